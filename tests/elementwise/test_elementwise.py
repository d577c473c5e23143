"""Operators, `exp`, `map` and `astype`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.reference import Input, Pattern, check

SHAPE = (2, 40, 24)


@pytest.mark.quick(dynamic=False, fn=jbs.exp)
@pytest.mark.quick(dynamic=True, fn=operator.neg)
@pytest.mark.once
@pytest.mark.parametrize(
    ("fn", "reference"), [(jbs.exp, jnp.exp), (operator.neg, operator.neg), (lambda x: x.map(jnp.cos), jnp.cos)]
)
def test_unary(rng, dynamic, fn, reference):
    pattern = Pattern.random(rng, SHAPE, dynamic=dynamic)
    check(fn, reference, Input.random(rng, SHAPE, pattern), out=pattern)


@pytest.mark.once
def test_astype(rng):
    pattern = Pattern.random(rng, SHAPE, dynamic=True)
    x = Input.random(rng, SHAPE, pattern)
    check(lambda x: x.astype(jnp.bfloat16), lambda x: x, x, out=pattern, dtype=jnp.bfloat16)
    flags = x.operand.map(lambda blocks: blocks > 0)
    np.testing.assert_array_equal(flags.blocks, pattern.pack(x.values > 0, pattern.capacity, False))


@pytest.mark.once
def test_map_keeps_the_gradient_of_what_it_closes_over_finite(rng, dynamic):
    pattern = Pattern.random(rng, SHAPE, dynamic=dynamic)
    pattern.mask[0] = False
    x = Input(rng.uniform(3, 4, SHAPE).astype(np.float32), pattern)

    def reference(x, w):
        return w * jnp.log(jnp.where(pattern.entries, x, 3) - 2)

    check(lambda x, w: x.map(lambda blocks: w * jnp.log(blocks - 2)), reference, x, Input.random(rng, ()), out=pattern)


@pytest.mark.quick(fn=operator.add, kinds=(False, True))
@pytest.mark.quick(fn=operator.sub, kinds=(False, False))
@pytest.mark.quick(fn=operator.mul, kinds=(False, False))
@pytest.mark.once
@pytest.mark.parametrize("kinds", [(False, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize(
    ("fn", "join"), [(operator.add, operator.or_), (operator.sub, operator.or_), (operator.mul, operator.and_)]
)
def test_two_sparse_operands(rng, fn, join, kinds):
    left, right = Pattern.random(rng, SHAPE, dynamic=kinds[0]), Pattern.random(rng, (3, 1, 40, 24), dynamic=kinds[1])
    a, b = Input.random(rng, SHAPE, left), Input.random(rng, (3, 1, 40, 24), right)
    check(fn, fn, a, b, out=left.with_mask(join(left.mask, right.mask)))


@pytest.mark.once
@pytest.mark.parametrize("density", [0, 0.6])
def test_sum_with_the_same_or_an_empty_layout(rng, density):
    pattern = Pattern.random(rng, SHAPE)
    other = pattern if density else Pattern.random(rng, SHAPE, density=0)
    check(operator.add, operator.add, Input.random(rng, SHAPE, pattern), Input.random(rng, SHAPE, other), out=pattern)


@pytest.mark.quick(fn=operator.mul, shape=(40, 24))
@pytest.mark.quick(fn=operator.truediv, shape=(24,))
@pytest.mark.parametrize("shape", [(), (24,), (40, 1), (2, 1, 1), (40, 24), (3, 1, 1, 24)], ids=str)
@pytest.mark.parametrize("fn", [operator.mul, operator.truediv])
def test_a_dense_factor(rng, fn, shape):
    pattern = Pattern.random(rng, SHAPE, dynamic=fn is operator.truediv)
    factor = Input(np.asarray(rng.uniform(1, 2, shape), np.float32))
    check(fn, fn, Input.random(rng, SHAPE, pattern), factor, out=pattern)


@pytest.mark.once
def test_python_and_numpy_factors_on_either_side(rng):
    x = Input.random(rng, SHAPE, Pattern.random(rng, SHAPE), "bfloat16").operand
    two = np.full(24, 2, jnp.bfloat16)
    for result in (2 * x, x * 2.0, x / 0.5, two * x, jnp.asarray(two) * x):
        assert result.dtype == jnp.bfloat16
        np.testing.assert_array_equal(jbs.to_dense(result), 2 * jbs.to_dense(x))


@pytest.mark.once
def test_a_factor_is_not_broadcast_to_the_dense_shape():
    x = jbs.BlockSparse(jnp.ones((4096, 16, 16)), jbs.layouts.banded((65536, 65536), 16, 0, 0))
    compiled = jax.jit(operator.mul).lower(x, jnp.ones(65536)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * x.blocks.nbytes


@pytest.mark.once
def test_a_divisor_of_zero_for_an_empty_matrix(rng, dynamic):
    pattern = Pattern.random(rng, SHAPE, dynamic=dynamic)
    pattern.mask[1] = False
    divisors = Input(np.array([2, 0], np.float32).reshape(2, 1, 1))
    x = Input.random(rng, SHAPE, pattern)
    check(operator.truediv, lambda x, d: x / jnp.where(d == 0, 1, d), x, divisors, out=pattern)


@pytest.mark.quick(dtype="float64")
@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_row_factor_in_a_dtype_that_products_lack(rng, dtype):
    pattern = Pattern.random(rng, (40, 24), dynamic=True)
    with jax.enable_x64():
        x = jbs.to_sparse(np.ones((40, 24), dtype), pattern.layout)
        gradient = jax.grad(lambda v: jbs.to_dense(x * v).sum().real)(jnp.ones(24, dtype))
    np.testing.assert_array_equal(gradient, pattern.entries.sum(0))


@pytest.mark.once
def test_weak_operands_take_the_sparse_dtype():
    x = jbs.from_dense(jnp.ones((16, 16), jnp.bfloat16), 16)
    for result in (x * jnp.full(16, 2.0), x / jnp.full((16, 16), 2), x @ jnp.full((16, 16), 2.0)):
        assert result.dtype == jnp.bfloat16
