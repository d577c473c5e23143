"""A mask that many layers use is evaluated once, and is in the program once."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.masks import predicate
from tests.attention.reference import dense_attention
from tests.support.jaxprs import equations
from tests.support.reference import assert_close

pytestmark = pytest.mark.once

MAKERS = {
    "from_mod": lambda fn: masks.from_mod(lambda b, h, i, j: fn(i, j)),
    "from_fn": masks.from_fn,
}


@pytest.mark.parametrize("maker", MAKERS)
def test_layers_share_a_concrete_mask(maker):
    columns = jnp.arange(1000) % 50

    def constants(count):
        def layers(x):
            for _ in range(count):
                x = jbs.attention(x, x, x, MAKERS[maker](lambda i, j: abs(i % 50 - columns[j]) < 7))
            return x

        closed = jax.make_jaxpr(layers)(jnp.ones((1000, 1, 8)))
        literals = [x.val for eqn in closed.eqns for x in eqn.invars if hasattr(x, "val")]
        return sum({id(x): x.nbytes for x in (*closed.consts, *literals) if np.ndim(x)}.values())

    assert constants(3) == constants(1) > 63 * 63


def test_layers_classify_a_concrete_mask_once(monkeypatch):
    classify = mock.Mock(wraps=predicate._classified)
    monkeypatch.setattr(predicate, "_classified", classify)

    def layers(x):
        for reach in (3, 3, 4, 3):
            x = jbs.attention(x, x, x, masks.from_mod(lambda b, h, i, j, reach=reach: i - j < reach))
        return x

    jax.eval_shape(layers, jnp.ones((40, 1, 8)))
    assert classify.call_count == 2


@pytest.mark.thorough
@pytest.mark.quick(maker="from_mod", transform=jax.grad)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_traced_mask_is_evaluated_outside_a_scan(rng, maker, transform):
    x, times = (jnp.asarray(rng.normal(size=shape), "f") for shape in ((2, 40, 1, 8), (2, 40)))

    def model(attend):
        def loss(x, times):
            times = times.ravel()
            layer = jax.checkpoint(lambda x, _: (attend(x, times), None))
            return jax.lax.scan(layer, x, length=2)[0].var()

        return jax.jit(transform(loss))

    def holds(times):
        return lambda i, j: jnp.cbrt(times[i] - times[j]) < 0.5

    ours = model(lambda x, times: jbs.attention(x, x, x, MAKERS[maker](holds(times))))
    with jax.numpy_rank_promotion("allow"):
        expected = model(lambda x, times: dense_attention(x, x, x, holds(times)(*np.ogrid[:40, :40]))[0])(x, times)
    assert_close(ours(x, times), np.asarray(expected), 1e-4)
    loops = [eqn for eqn in equations(jax.make_jaxpr(ours)(x, times)) if eqn.primitive.name == "scan"]
    assert loops
    assert not any(eqn.primitive.name == "cbrt" for loop in loops for eqn in equations(loop.params["jaxpr"]))
