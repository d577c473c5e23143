"""Gather and scatter-add of panels, which are rectangular slices of a batch of matrices, in plain JAX.

An index has shape `[..., n, k]`. It holds the start of each of `n` panels along the `k` trailing axes of the array, and
its batch axes broadcast against those of the array.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.padding import with_rank

# Sums `[n, width]` values by their segments into that many rows, in a fixed order. It drops negative segments.
type SegmentSum = Callable[[jax.Array, jax.Array, int], jax.Array]

# A panel with at least this many elements is worth a loop iteration of its own.
_LARGE_PANEL = 2**14


def _over_batches(fn: Any, *ranks: int, result: int) -> Any:
    """Maps `fn` over batch axes, without copying the arguments that broadcast."""
    axes = [",".join(f"a{arg}_{axis}" for axis in range(rank)) for arg, rank in enumerate((*ranks, result))]
    return jnp.vectorize(fn, signature=f"({'),('.join(axes[:-1])})->({axes[-1]})")


def corners(rank: int, *starts: IndexArray) -> jax.Array:
    """Builds an index with `rank` batch axes from the panels' `[..., n]` starts along each axis."""
    return jnp.stack(jnp.broadcast_arrays(*(with_rank(start, rank + 1) for start in starts)), axis=-1)


def padded_shape(shape: Shape, panel: Pair) -> Shape:
    """`shape` with its last two axes rounded up to whole panels."""
    return (*shape[:-2], *(size + -size % step for size, step in zip(shape[-2:], panel, strict=True)))


def padded(dense: jax.Array, panel: Pair) -> jax.Array:
    """`dense` padded with zeros to a whole number of panels."""
    pad_widths = [(0, new - old) for old, new in zip(dense.shape, padded_shape(dense.shape, panel), strict=True)]
    return jnp.pad(dense, pad_widths)


def stack(dense: jax.Array, width: int) -> jax.Array:
    """Splits the columns of `dense` into `n` panels of that width, stacked as `[..., n, rows, width]`."""
    return dense.reshape((*dense.shape[:-1], -1, width)).swapaxes(-3, -2)


def unstack(stacked: jax.Array) -> jax.Array:
    """Undoes `stack`."""
    return jax.lax.collapse(stacked.swapaxes(-3, -2), -2)


def accumulator(shape: Shape, *inputs: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """Zeros in which to accumulate a result that is computed from `inputs`.

    The barrier ties the zeros to the inputs. XLA would otherwise share one array of zeros between several accumulators,
    keep it alive, and copy it for each.
    """
    return jnp.full(shape, jax.lax.optimization_barrier((jnp.zeros((), dtype), inputs))[0])


def gather(array: jax.Array, index: jax.Array, panel: Shape) -> jax.Array:
    """Gathers panels as `[..., n, *panel[-2:]]`. A start that is out of bounds is clamped.

    `panel` has a panel's size along each of the array's axes after the batch axes.
    """
    dimension_numbers = jax.lax.GatherDimensionNumbers(
        offset_dims=(1, 2),
        collapsed_slice_dims=tuple(range(len(panel) - 2)),
        start_index_map=tuple(range(index.shape[-1])),
    )
    unbatched = functools.partial(jax.lax.gather, dimension_numbers=dimension_numbers, slice_sizes=panel, mode="clip")
    return _over_batches(unbatched, len(panel), 2, result=3)(array, index)


def scatter(array: jax.Array, index: jax.Array, panels: jax.Array, combine: Any = jax.lax.scatter_add) -> jax.Array:
    """Adds `[..., n, rows, columns]` panels to `array`, and drops those with a negative start.

    Along a batch axis where `array` has size 1, the panels of all the matrices go into that one matrix.
    """
    rank = index.ndim - 2
    merged = [axis for axis in range(rank) if array.shape[axis] == 1 != panels.shape[axis]]
    has_few_large_panels = math.prod(index.shape[:-2]) == 1 and 0 < index.shape[-2] * _LARGE_PANEL <= panels.size
    if has_few_large_panels and not merged and combine is jax.lax.scatter_add:
        return _add_sequentially(array, index.reshape(index.shape[-2:]), panels)
    if merged:
        index = jnp.broadcast_to(index, panels.shape[:-2] + index.shape[-1:])
        before_panel_axis = range(rank - len(merged), rank)
        index, panels = (
            jnp.moveaxis(x, merged, before_panel_axis).reshape((*array.shape[:rank], -1, *x.shape[rank + 1 :]))
            for x in (index, panels)
        )
    dimension_numbers = jax.lax.ScatterDimensionNumbers(
        update_window_dims=(1, 2),
        inserted_window_dims=tuple(range(array.ndim - rank - 2)),
        scatter_dims_to_operand_dims=tuple(range(index.shape[-1])),
    )
    unbatched = functools.partial(combine, dimension_numbers=dimension_numbers, mode="drop")
    return _over_batches(unbatched, array.ndim - rank, 2, 3, result=array.ndim - rank)(array, index, panels)


def add(array: jax.Array, index: jax.Array, panels: jax.Array, segment_sum: SegmentSum | None) -> jax.Array:
    """`scatter`, through `segment_sum` if there is one. The panels must then tile the array."""
    if segment_sum is None:
        return scatter(array, index, panels)
    rank, (height, width) = index.ndim - 2, panels.shape[-2:]
    is_dense, batch = array.ndim == rank + 2, array.shape[:rank]
    grid = (array.shape[-2] // height, array.shape[-1] // width) if is_dense else (array.shape[-3],)
    cells = index[..., 0] // height * grid[-1] + index[..., 1] // width if is_dense else index[..., 0]
    firsts = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape((*batch, 1)) * math.prod(grid)
    segments = jnp.broadcast_to(jnp.where(index.min(-1) >= 0, firsts + cells, -1), panels.shape[:-2])
    sums = segment_sum(panels.reshape(segments.size, -1), segments.ravel(), math.prod(batch + grid))
    sums = sums.reshape((*batch, *grid, height, width))
    return array + (sums.swapaxes(-3, -2) if is_dense else sums).reshape(array.shape)


def _add_sequentially(array: jax.Array, corners: jax.Array, panels: jax.Array) -> jax.Array:
    """`scatter` as a loop over the panels, for `[n, k]` starts that all matrices share.

    On a CPU, XLA vectorises these slice updates but does not vectorise a scatter.
    """
    rank, zero = panels.ndim - 3, jnp.int32(0)
    shape = panels.shape[:rank] + (1,) * (array.ndim - rank - 2) + panels.shape[-2:]

    def add_one(item: jax.Array, array: jax.Array) -> jax.Array:
        starts = [zero] * rank + list(corners[item]) + [zero] * (array.ndim - rank - corners.shape[1])
        old = jax.lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)
        panel = jax.lax.dynamic_index_in_dim(panels, item, rank).reshape(shape)
        new = jnp.where(corners[item].min() >= 0, old + panel, old)
        return jax.lax.dynamic_update_slice(array, new, starts, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(corners), add_one, array)
