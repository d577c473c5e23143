"""Launches the conversions and the transposition."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jbs import checks, tables
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs.layout import grid_of
from jbs_kernels.copy import to_blocks_kernel, to_dense_kernel

_NATIVE = {*checks.FLOATS, jnp.dtype("float64")} | {
    jnp.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)
}


def _for_any_dtype(routine: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Extends a copy to the dtypes that Triton lacks: complex by parts, and narrow ones exactly widened."""

    @functools.wraps(routine)
    def extended(*operands: Operand) -> jax.Array:
        *inputs, out = operands
        dtype = out.data.dtype

        def through(convert: Callable[[jax.Array], jax.Array]) -> jax.Array:
            converted = [dataclasses.replace(x, data=convert(x.data)) for x in inputs]
            result = jax.ShapeDtypeStruct(out.data.shape, converted[0].data.dtype)
            return routine(*converted, dataclasses.replace(out, data=result))

        if dtype in _NATIVE:
            return routine(*operands)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return jax.lax.complex(through(jnp.real), through(jnp.imag))
        wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int8
        return through(lambda data: data.astype(wide)).astype(dtype)

    return extended


@_for_any_dtype
def to_sparse(source: Operand, out: Operand) -> jax.Array:
    batches, tiles = Batches.of(source, out), tiling.for_blocks(source, out)
    runs = -(-out.pattern.capacity // tiles.depth)
    return launch(
        to_blocks_kernel,
        source.data,
        source.lines[2] if source.is_sparse else None,
        out.coordinates,
        batches.overflow(out.data.dtype, out.layout),
        out=out.data,
        programs=batches.matrices * runs * math.prod(grid_of(out.block, (tiles.rows, tiles.columns))),
        tiles=tiles,
        SOURCE=batches.describe(source, out.block),
        OUT=batches.describe(out),
    )


def transpose(x: Operand, out: Operand) -> jax.Array:
    return to_sparse(x.T, out)


@_for_any_dtype
def to_dense(x: Operand, fill: Operand, out: Operand) -> jax.Array:
    batches, tiles = Batches.of(x, fill, out), tiling.for_dense(x)
    tile = (tiles.rows, tiles.columns)
    return launch(
        to_dense_kernel,
        x.data,
        tables.slot_grid(x.pattern.tables),
        fill.data,
        batches.overflow(out.data.dtype, x.layout),
        out=out.data,
        programs=batches.matrices * math.prod(grid_of(out.shape, tile)),
        tiles=tiles,
        X=batches.describe(x),
        FILL=batches.describe(fill, (1, 1)),
        OUT=batches.describe(out, tile),
        SUMMED=batches.summed,
    )
