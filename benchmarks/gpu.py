"""Times jbs on a GPU, in bfloat16."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jbs
from benchmarks.common import BATCH, PATTERNS, PRODUCTS, SIZE, random_mask
from benchmarks.jax_side import blocks_of, device_copy, masked, normal, on_a_gpu, product_cases, record

DTYPE = jnp.bfloat16


def ceilings() -> None:
    a, b = normal(0, (SIZE, SIZE), DTYPE), normal(1, (SIZE, SIZE), DTYPE)
    expected = a.astype(jnp.float32) @ b.astype(jnp.float32)
    record("jax", "dense product", jnp.matmul, (a, b), expected, amount=2 * SIZE**3)
    device_copy()


def product(work: str, fn: Any, args: Sequence[Any], expected: Any, **facts: Any) -> None:
    """Times the portable kernels too, if the default ones are others."""
    record("jbs", work, fn, args, expected, **facts)
    if any(name.startswith("hopper_") for name in jbs.kernels_used(fn, *args)):
        with jbs.use_backend("portable"):
            record("portable", work, fn, args, expected, **facts)


@jax.jit
def dense_softmax(scores: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = jax.nn.softmax(scores.astype(jnp.float32))
    return y.astype(DTYPE), (y * (g - (y * g).sum(-1, keepdims=True))).astype(DTYPE)


def memory_bound(block: int, density: float) -> None:
    mask = random_mask(block, density)
    layout, facts = jbs.Layout.from_mask(mask, block), {"block": block, "density": density}
    dense, dense_g = (normal(seed, (BATCH, SIZE, SIZE), DTYPE) for seed in (0, 1))
    x, g = (jbs.BlockSparse(blocks_of(array, mask), layout) for array in (dense, dense_g))
    size = x.blocks.nbytes
    y, dx = (blocks_of(array, mask) for array in dense_softmax(masked(dense, mask, -jnp.inf), dense_g))
    record("jbs", "softmax", jbs.softmax, (x,), y, amount=2 * size, **facts)
    pullback = jax.vjp(jbs.softmax, x)[1]
    record("jbs", "softmax, gradient", lambda f, g: f(g), (pullback, g), dx, amount=3 * size, **facts)
    record("jbs", "to_sparse", lambda array: jbs.to_sparse(array, layout), (dense,), x, amount=2 * size, **facts)
    record("jbs", "to_dense", jbs.to_dense, (x,), masked(dense, mask), amount=size + dense.nbytes, **facts)
    record("jbs", "transpose", jbs.transpose, (x,), blocks_of(dense.mT, mask.T), amount=2 * size, **facts)


def rebuilt_layout(block: int = 128, density: float = 0.1) -> None:
    work, multiply, (a, b), expected, operations = next(product_cases("sparse @ dense", block, density, SIZE, DTYPE))

    def rebuild(mask: jax.Array, blocks: jax.Array, b: jax.Array) -> jax.Array:
        return jbs.BlockSparse(blocks, jbs.Layout.from_mask(mask, block, capacity=len(blocks))) @ b

    facts = {"amount": operations, "block": block, "density": density}
    record("jbs", f"{work}, static layout", multiply, (a, b), expected, **facts)
    record("jbs", f"{work}, rebuilt layout", rebuild, (jnp.asarray(a.layout.to_mask()), a.blocks, b), expected, **facts)


def main() -> None:
    with on_a_gpu():
        ceilings()
        for block, density in PATTERNS:
            for work in PRODUCTS:
                for *case, operations in product_cases(work, block, density, SIZE, DTYPE):
                    product(*case, amount=operations, block=block, density=density)
            memory_bound(block, density)
        rebuilt_layout()


if __name__ == "__main__":
    main()
