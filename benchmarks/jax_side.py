"""What the GPU and CPU benchmarks of jbs share: a checked timing, and the products with their gradients."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.common import BATCH, PRODUCTS, SIZE, Record, measure, product_masks


@contextlib.contextmanager
def on_a_gpu() -> Iterator[None]:
    """Requires the triton backend, and reports the versions at the end."""
    if jbs.current_backend() != "triton":
        raise SystemExit("the GPU benchmark needs a CUDA GPU and the triton backend; pass --only cpu to do without")
    yield
    import triton  # only now, so that the first call paid for it

    versions = {"GPU": jax.devices()[0].device_kind, "JAX": jax.__version__, "Triton": triton.__version__}
    print(json.dumps({"versions": versions}), flush=True)


@jax.jit
def _relative_error(result: jax.Array, expected: jax.Array) -> jax.Array:
    result, expected = result.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(result - expected).sum() / jnp.square(expected).sum())


def relative_error(result: Any, expected: Any) -> float:
    """The largest among the leaves."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    return float(np.max([_relative_error(*pair) for pair in pairs]))


def record(
    library: str,
    work: str,
    fn: Any,
    args: Sequence[Any],
    expected: Any,
    part: Any = lambda x: x,
    compiler_options: Any = None,
    **facts: Any,
) -> None:
    """Times `jax.jit(fn)`, and compares that `part` of its result with `expected`."""
    jitted, args = jax.jit(fn, compiler_options=compiler_options), jax.block_until_ready((args, expected))[0]
    result, seconds, first = measure(lambda: jitted(*args), jax.block_until_ready)
    temporaries = jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes
    Record(
        library, work, seconds, first, relative_error(part(result), expected), temporaries=temporaries, **facts
    ).emit()


def device_copy() -> None:
    source = normal(0, (BATCH, SIZE, SIZE), jnp.bfloat16)
    record("jax", "device copy", jnp.copy, (source,), source, amount=2 * source.nbytes)


@functools.cache
def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


@jax.jit
def masked(dense: jax.Array, mask: jax.Array, fill: float = 0) -> jax.Array:
    block = dense.shape[-1] // len(mask)
    return jnp.where(mask.repeat(block, 0).repeat(block, 1), dense, fill)


def blocks_of(dense: jax.Array, mask: np.ndarray) -> jax.Array:
    """The stored blocks, by plain indexing."""
    return _take_blocks(dense, np.flatnonzero(mask), len(mask))


@functools.partial(jax.jit, static_argnums=2)
def _take_blocks(dense: jax.Array, cells: jax.Array, grid: int) -> jax.Array:
    *batch, size, _ = dense.shape
    tiled = dense.reshape((*batch, grid, size // grid, grid, size // grid)).swapaxes(-3, -2)
    return tiled.reshape((*batch, grid * grid, size // grid, size // grid))[..., cells, :, :]


def product_cases(work: str, block: int, density: float, size: int, dtype: Any) -> Iterator[tuple[Any, ...]]:
    """The name, function, arguments, expected result and operations of a product, then of its gradients."""
    masks, operations = product_masks(work, block, density, size)
    layouts = [jbs.Layout.from_mask(m, block) if flag else None for m, flag in zip(masks, PRODUCTS[work], strict=True)]

    def stored(dense: jax.Array, which: int) -> Any:
        layout = layouts[which]
        return dense if layout is None else jbs.BlockSparse(blocks_of(dense, masks[which]), layout)

    a, b, g = (masked(normal(which, (size, size), dtype), masks[which]) for which in range(3))
    multiply = functools.partial(jbs.matmul, out_layout=layouts[2])
    args = [stored(dense, which) for which, dense in enumerate((a, b, g))]
    yield work, multiply, args[:2], stored(a @ b, 2), operations
    expected = stored(g @ b.T, 0), stored(a.T @ g, 1)
    yield f"{work}, gradients", lambda a, b, g: jax.vjp(multiply, a, b)[1](g), args, expected, 2 * operations
