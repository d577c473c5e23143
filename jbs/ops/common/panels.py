"""Reads and adds to rectangular panels of batches of matrices, where they lie.

An index is `[..., n, k]`: the first corner of each of `n` panels, along the `k` trailing axes of the
array. Its batch axes broadcast against those of the array.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.padding import with_rank

# From this many elements, a panel is worth a step of a loop to itself.
_LARGE_PANEL = 2**14


def _over_batches(fn: Any, *ranks: int, result: int) -> Any:
    """Maps `fn` over batch axes, without copying the arguments that broadcast."""
    axes = [",".join(f"a{arg}_{axis}" for axis in range(rank)) for arg, rank in enumerate((*ranks, result))]
    return jnp.vectorize(fn, signature=f"({'),('.join(axes[:-1])})->({axes[-1]})")


def corners(rank: int, *starts: IndexArray) -> jax.Array:
    """An index with `rank` batch axes, from the `[..., n]` starts along each axis."""
    return jnp.stack(jnp.broadcast_arrays(*(with_rank(start, rank + 1) for start in starts)), axis=-1)


def padded_shape(shape: Shape, panel: Pair) -> Shape:
    """`shape` with its last two axes rounded up to whole panels."""
    return (*shape[:-2], *(size + -size % step for size, step in zip(shape[-2:], panel, strict=True)))


def padded(dense: jax.Array, panel: Pair) -> jax.Array:
    """`dense` with zeros up to whole panels."""
    edges = [(0, new - old) for old, new in zip(dense.shape, padded_shape(dense.shape, panel), strict=True)]
    return jnp.pad(dense, edges)


def stack(dense: jax.Array, width: int) -> jax.Array:
    """`[..., n, rows, width]`: the columns of `dense`, which is `n` panels wide."""
    return dense.reshape((*dense.shape[:-1], -1, width)).swapaxes(-3, -2)


def unstack(stacked: jax.Array) -> jax.Array:
    """Undoes `stack`."""
    return jax.lax.collapse(stacked.swapaxes(-3, -2), -2)


def accumulator(shape: Shape, *inputs: jax.Array) -> jax.Array:
    """float32 zeros for a sum over `inputs`. XLA would keep plain zeros for several sums, and copy them for each."""
    return jnp.full(shape, jax.lax.optimization_barrier((jnp.float32(0), inputs))[0])


def gather(array: jax.Array, index: jax.Array, panel: Shape) -> jax.Array:
    """`[..., n, *panel[-2:]]`. `panel` has the size along every trailing axis. Bad corners are clamped."""
    numbers = jax.lax.GatherDimensionNumbers(
        offset_dims=(1, 2),
        collapsed_slice_dims=tuple(range(len(panel) - 2)),
        start_index_map=tuple(range(index.shape[-1])),
    )
    one = functools.partial(jax.lax.gather, dimension_numbers=numbers, slice_sizes=panel, mode="clip")
    return _over_batches(one, len(panel), 2, result=3)(array, index)


def scatter(array: jax.Array, index: jax.Array, panels: jax.Array, combine: Any = jax.lax.scatter_add) -> jax.Array:
    """Adds `[..., n, rows, columns]` panels to `array`, dropping those with a negative corner.

    Along a batch axis where `array` has size 1, the panels of all the matrices land in the one.
    """
    rank = index.ndim - 2
    merged = [axis for axis in range(rank) if array.shape[axis] == 1 != panels.shape[axis]]
    is_few = math.prod(index.shape[:-2]) == 1 and 0 < index.shape[-2] * _LARGE_PANEL <= panels.size
    if is_few and not merged and combine is jax.lax.scatter_add:
        return _add_in_turn(array, index.reshape(index.shape[-2:]), panels)
    if merged:
        index = jnp.broadcast_to(index, panels.shape[:-2] + index.shape[-1:])
        beside_n = range(rank - len(merged), rank)
        index, panels = (
            jnp.moveaxis(x, merged, beside_n).reshape((*array.shape[:rank], -1, *x.shape[rank + 1 :]))
            for x in (index, panels)
        )
    numbers = jax.lax.ScatterDimensionNumbers(
        update_window_dims=(1, 2),
        inserted_window_dims=tuple(range(array.ndim - rank - 2)),
        scatter_dims_to_operand_dims=tuple(range(index.shape[-1])),
    )
    one = functools.partial(combine, dimension_numbers=numbers, mode="drop")
    return _over_batches(one, array.ndim - rank, 2, 3, result=array.ndim - rank)(array, index, panels)


def _add_in_turn(array: jax.Array, corners: jax.Array, panels: jax.Array) -> jax.Array:
    """`scatter` for `[n, k]` corners that all matrices share. On a CPU this is vectorised, and a scatter is not."""
    rank, zero = panels.ndim - 3, jnp.int32(0)
    shape = panels.shape[:rank] + (1,) * (array.ndim - rank - 2) + panels.shape[-2:]

    def add(item: jax.Array, array: jax.Array) -> jax.Array:
        starts = [zero] * rank + list(corners[item]) + [zero] * (array.ndim - rank - corners.shape[1])
        old = jax.lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)
        panel = jax.lax.dynamic_index_in_dim(panels, item, rank).reshape(shape)
        new = jnp.where(corners[item].min() >= 0, old + panel, old)
        return jax.lax.dynamic_update_slice(array, new, starts, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(corners), add, array)
