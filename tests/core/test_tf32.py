"""float32 at default precision is rounded to the nearest TF32, where the tensor cores alone would round it down."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs

BAND = jbs.layouts.banded((64, 64), 16, 1, 1)
# Cut to TF32's 10 bits this is 1, and rounded it is 1 + 2^-10, which is 15 times as near.
VALUE = 1 + 15 * 2**-14

PRODUCTS = {
    "sparse @ dense": lambda x, y: jbs.to_sparse(x, BAND) @ y,
    "unaligned": lambda x, y: jbs.to_sparse(x, BAND) @ y[:, :63],
    "sparse result": lambda x, y: jbs.matmul(x, y, out_layout=BAND).blocks,
    "sparse @ sparse": lambda x, y: (jbs.to_sparse(x, BAND) @ jbs.to_sparse(y, BAND)).blocks,
    "ragged_dot": lambda x, y: jbs.ragged_dot(x, jnp.stack([y, y]), [24, 40]),
    "attention": lambda x, y: jbs.attention(x[:, None], x[:, None], y[:, None], scale=2**-6, return_lse=True),
}


@pytest.mark.quick(architecture=90, name="attention")
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.usefixtures("architecture")
def test_products_do_not_shrink(name):
    def results(precision):
        def step(x, y):
            result, pullback = jax.vjp(PRODUCTS[name], x, y)
            gradients = pullback(jax.tree.map(lambda x: jnp.full_like(x, VALUE), result))
            return [x.sum() for x in jax.tree.leaves((result, gradients[name == "attention" :]))]

        with jax.default_matmul_precision(precision):
            return jax.jit(step)(*[jnp.full((64, 64), VALUE)] * 2)

    np.testing.assert_allclose(results("default"), results("highest"), rtol=2e-4)


@pytest.mark.interpret(architecture=90)
@pytest.mark.skipif(jbs.current_backend() == "xla", reason="the xla backend leaves the rounding to XLA")
@pytest.mark.usefixtures("architecture")
def test_the_rounding_itself():
    values = np.array([VALUE, -VALUE, 1 + 2**-12, 2 - 2**-20, 0, np.inf, np.nan], "f")
    product = jbs.ragged_dot(values[:, None], np.ones((1, 1, 1), "f"), [7], precision="default")
    np.testing.assert_array_equal(product[:, 0], [1 + 2**-10, -1 - 2**-10, 1, 2, 0, np.inf, np.nan])


@pytest.mark.interpret(architecture=80)
@pytest.mark.usefixtures("architecture")
def test_all_of_attention_breaks_ties_alike():
    """4,098 lies midway between two TF32 numbers. Rounded both ways, it would move a score by thousands."""
    q, k, v = 2 * np.random.default_rng(0).integers(-1, 2, (3, 64, 1, 16)).astype("f")  # Exact sums, in any order
    q[..., 0], k[..., 0] = 4098, 4096
    with jax.default_matmul_precision("default"):
        dv = jax.jit(jax.grad(lambda q, k, v: jbs.attention(q, k, v).sum(), 2))(q, k, v)
    np.testing.assert_allclose(dv.sum(0), 64, rtol=1e-3)  # Each query's weights add up to 1.
