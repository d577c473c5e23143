"""Sparse gradients whose leaves have been added or joined as if all of them were values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbs import embedding
from tests.support.pytrees import stacked, summed_over_devices

pytestmark = pytest.mark.usefixtures("default_promotion")


def tables():
    return embedding.Tables.from_arrays([jnp.zeros((8, 2))])


def gradient_of(rows):
    return embedding.sparse_grad(tables(), embedding.Request.from_padded(jnp.asarray(rows)[None]), jnp.ones((1, 2)))


def applied(gradient):
    optimizer = embedding.sgd(-1.0)
    return optimizer.apply(tables(), optimizer.init(tables()), gradient)[0].arrays[0]


SUMS = {
    "tree.map": lambda a, b: jax.tree.map(jnp.add, a, b),
    "psum": lambda a, b: summed_over_devices(stacked(a, b)),
    "difference": lambda a, b: jax.tree.map(jnp.subtract, 2 * a, a),
}
GRADIENT_USES = {"apply": applied, "to_arrays": lambda x: x.to_arrays()[0], "+": lambda x: (x + x).values}


@pytest.mark.quick(use="to_arrays")
@pytest.mark.parametrize(
    ("how", "use"), [(how, "apply") for how in SUMS] + [("tree.map", "to_arrays"), ("tree.map", "+")]
)
def test_added_row_numbers_are_an_error_or_nan(how, use):
    def program(a, b):
        return GRADIENT_USES[use](SUMS[how](a, b))

    jitted = jax.jit(program)
    for rows in (([1, 2], [3, 5]), ([0, 1], [0, 1]), ([6, 7], [5, 6])):
        terms = list(map(gradient_of, rows))
        result = np.asarray(jitted(*terms))
        assert np.isnan(result).any() and not np.nan_to_num(result).any()
        with pytest.raises(ValueError, match="with \\+ or accumulate"):
            program(*terms)


@pytest.mark.interpret
def test_sparse_gradients_can_be_joined_and_zeroed_as_pytrees():
    a, b = gradient_of([1, 2]), gradient_of([2, 5])
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), jax.tree.map(jnp.zeros_like, a), a, b)
    assert applied(joined)[:, 0].tolist() == [0, 1, 2, 0, 0, 1, 0, 0]


@pytest.mark.thorough
@pytest.mark.quick(capacity=3)
@pytest.mark.quick(capacity=100)
@pytest.mark.parametrize("capacity", [3, 4, 100])
def test_a_scan_accumulates_sparse_gradients(capacity):
    start, rows = embedding.SparseGrad.zeros(tables(), capacity), jnp.array([[1, 2], [3, 5], [2, -1]])
    total, _ = jax.lax.scan(lambda total, rows: (total.accumulate(gradient_of(rows)), None), start, rows)
    if capacity >= 4:
        assert applied(total)[:, 1].tolist() == [0, 1, 2, 1, 0, 1, 0, 0]
    else:
        assert jnp.isnan(applied(total)).any()
        with pytest.raises(ValueError, match="4 rows, more than the capacity of 3"):
            start.accumulate(gradient_of(rows[0])).accumulate(gradient_of(rows[1]))


@pytest.mark.once
def test_a_gradient_is_not_added_to_each_of_a_stack():
    with pytest.raises(ValueError, match="call sum"):
        stacked(gradient_of([1]), gradient_of([2])) + gradient_of([3])
