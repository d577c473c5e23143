"""Tile, repeat, split, merge and relayout. All five are one copy between whole matrices and their parts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.ops.rearrange.operations import Rearrange
from jbs.sparse import block_csr
from jbs.sparse import parts as part_layouts
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Layout
from jbs_kernels.rearrange.specs import Partition


def relayout(x: BlockSparse, layout: Layout) -> BlockSparse:
    """Copies `x` to another pattern or block size. Blocks that `layout` lacks are dropped, and new ones are zero.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((64, 64)), jbs.layouts.banded((64, 64), 16, 0, 0))
        >>> jbs.relayout(x, x.layout.with_block(32))
        BlockSparse(float32[64, 64], block=(32, 32), nnz=2)
    """
    x = checked("x", x)
    _check_target("layout", layout, x.shape)
    return _rearranged(x, layout, _partitions(x.layout), merges=True)


def split(x: BlockSparse, parts: int, axis: int = -1) -> BlockSparse:
    """Cuts `[..., M, N]` into `[..., parts, M, N / parts]` or, with `axis=-2`, into `[..., parts, M / parts, N]`.

    Example:
        >>> jbs.split(jbs.from_dense(jnp.eye(64), 16), 2)
        BlockSparse(float32[2, 64, 32], block=(16, 16), capacity=2)
    """
    axis, parts = _matrix_axis(axis, checked("x", x).ndim), checks.count("parts", parts)
    if parts == 0 or x.shape[axis] % parts:
        raise ValueError(f"parts must divide the size of axis {axis} of x's shape {x.shape}, got {parts}")
    layout = part_layouts.split(x.layout, axis, parts)
    return _rearranged(x, layout, _partitions(layout, axis, parts), merges=False, parts_axis=axis)


def merge(x: BlockSparse, axis: int = -1) -> BlockSparse:
    """Undoes `split`: `[..., parts, M, N]` becomes `[..., M, parts * N]` or, with `axis=-2`, `[..., parts * M, N]`.

    A non-negative `axis` refers to the axes of the result, so the same `axis` works for `split` and `merge`.

    Example:
        >>> jbs.merge(jbs.split(jbs.from_dense(jnp.eye(64), 16), 2))
        BlockSparse(float32[64, 64], block=(16, 16), nnz=4)
    """
    if checked("x", x).ndim < 3:
        raise ValueError(f"x must be [..., parts, M, N], got shape {x.shape}")
    axis, parts = _matrix_axis(axis, x.ndim - 1), x.shape[-3]
    layout = part_layouts.merged(x.layout.reshape_batch(x.layout.batch_shape or (1,)), axis, parts)
    return _rearranged(x, layout, _partitions(x.layout, axis, parts), merges=True, parts_axis=axis)


def tile(x: BlockSparse, reps: int | Sequence[int], *, out_layout: Layout | None = None) -> BlockSparse:
    """Lays copies of `x` end to end along each axis, as `jnp.tile` does.

    Args:
        x: Any dtype.
        reps: The number of copies along each of the last axes. If it is longer than `x.ndim`, batch axes are added.
        out_layout: The result's layout, of any block size. By default, the blocks that the copies touch.

    Example:
        >>> jbs.tile(jbs.from_dense(jnp.eye(32), 16), (3, 1, 2))
        BlockSparse(float32[3, 32, 64], block=(16, 16), nnz=4)
    """
    counts = [checks.count("reps", count) for count in (reps if np.iterable(reps) else [reps])]
    return _tile_or_repeat(x, [1] * (checked("x", x).ndim - len(counts)) + counts, False, out_layout)


def repeat(x: BlockSparse, repeats: int, axis: int, *, out_layout: Layout | None = None) -> BlockSparse:
    """Repeats each matrix, row or column, with the copies next to each other, as `jnp.repeat` does.

    Args:
        x: Any dtype.
        repeats: The number of copies. It is one int, which applies to every matrix, row or column.
        axis: Any axis.
        out_layout: The result's layout, of any block size. By default, the blocks that the copies touch.

    Example:
        >>> jbs.repeat(jbs.from_dense(jnp.eye(32), 16), 3, axis=0)
        BlockSparse(float32[96, 32], block=(16, 16), nnz=6)
    """
    counts = [1] * checked("x", x).ndim
    counts[checks.axis_from_end(axis, x.ndim)] = checks.count("repeats", repeats)
    return _tile_or_repeat(x, counts, True, out_layout)


def _matrix_axis(axis: Any, ndim: int) -> int:
    if (from_end := checks.axis_from_end(axis, ndim)) < -2:
        raise ValueError(f"axis must be that of the rows or the columns, -2 or -1, got {axis}")
    return from_end


def _check_target(name: str, layout: Any, shape: Shape) -> None:
    if checked_layout(name, layout).shape != shape[-2:]:
        raise ValueError(f"{name} must have the result's shape {shape[-2:]}, got {layout.shape}")
    checks.broadcast_batches(**{"the result": shape[:-2], name: layout.batch_shape})


def _partitions(part: Layout, axis: int = -1, parts: int = 1) -> tuple[Partition, Partition]:
    """The partitions of the rows and of the columns, for `parts` matrices shaped like `part` along `axis`."""
    return Partition(part.shape[0], parts if axis == -2 else 1), Partition(part.shape[1], parts if axis == -1 else 1)


def _reshaped_operand(blocks: jax.Array | None, layout: Layout, arrange: Any) -> Operand:
    """An operand whose data and layout each have their batch shape reshaped to `arrange(batch)`."""
    data = None if blocks is None else blocks.reshape(arrange(blocks.shape[:-3]) + blocks.shape[-3:])
    return Operand(data, layout.reshape_batch(arrange(layout.batch_shape)))


@functools.partial(jax.jit, static_argnames=("backend", "partitions", "merges", "parts_axis"))
def _rearranged_blocks(
    x: BlockSparse,
    layout: Layout,
    backend: backends.Choice,
    partitions: tuple[Partition, Partition],
    merges: bool,
    parts_axis: int | None,
) -> jax.Array:
    """Runs `Rearrange`, which expects two last batch axes: one for the row parts and one for the column parts."""

    def whole(batch: Shape) -> Shape:
        return (*batch, 1, 1)

    def parts(batch: Shape) -> Shape:
        batch = batch or (1,)
        return (*batch, 1) if parts_axis == -2 else (*batch[:-1], 1, batch[-1])

    sides = (whole, whole) if parts_axis is None else (parts, whole) if merges else (whole, parts)
    blocks = apply(
        Rearrange(backend, partitions, merges),
        _reshaped_operand(x.blocks, x.layout, sides[0]),
        _reshaped_operand(None, layout, sides[1]),
    )
    return blocks.squeeze((-5, -4)) if merges else jax.lax.collapse(blocks, -5, -3)


def _rearranged(
    x: BlockSparse,
    layout: Layout,
    partitions: tuple[Partition, Partition],
    *,
    merges: bool,
    parts_axis: int | None = None,
) -> BlockSparse:
    """Copies `x` onto `layout`.

    Unless `parts_axis` is None, one of the two holds the parts of that axis along its last batch axis.
    """
    return BlockSparse(_rearranged_blocks(x, layout, backends.choice(), partitions, merges, parts_axis), layout)


def _tile_or_repeat(x: BlockSparse, counts: list[int], interleaved: bool, out_layout: Layout | None) -> BlockSparse:
    """Implements `tile` or, with `interleaved`, `repeat`. `counts` has the number of copies along each axis."""
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    shape = tuple(checks.count("the result's size", size * count) for size, count in zip(sizes, counts, strict=True))
    checks.count("the number of matrices", math.prod(shape[:-2]))
    if out_layout is None:
        out_layout = _layout_of_copies(x.layout, counts, interleaved)
    _check_target("out_layout", out_layout, shape)
    return BlockSparse(_blocks_of_copies(x, out_layout, backends.choice(), tuple(counts), interleaved), out_layout)


@batched(1)
def _layout_of_copies(layout: Layout, counts: list[int], interleaved: bool) -> Layout:
    """The layout of the blocks that the copies touch."""
    for axis in (-2, -1):
        if counts[axis] != 1 and interleaved:
            layout = part_layouts.stretched(layout, axis, counts[axis])
        elif counts[axis] != 1:
            layout = part_layouts.merged(layout.reshape_batch((*layout.batch_shape, 1)), axis, counts[axis])
    xp, indices = block_csr.namespace(layout), layout.tables
    for axis, (size, count) in enumerate(zip(layout.batch_shape[::-1], counts[-3::-1], strict=False)):
        if size != 1 != count:
            batch_axis = len(layout.batch_shape) - 1 - axis
            copies = (
                xp.expand_dims(t, batch_axis + interleaved).repeat(count, batch_axis + interleaved) for t in indices
            )
            indices = block_csr.BlockIndices(
                *(t.reshape(*t.shape[:batch_axis], size * count, *t.shape[batch_axis + 2 :]) for t in copies)
            )
    return layout if indices is layout.tables else layout.with_tables(indices)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@batched(3, 1, gives=3)
def _blocks_of_copies(
    x: BlockSparse, layout: Layout, backend: backends.Choice, counts: Shape, interleaved: bool
) -> jax.Array:
    """The blocks of the copies.

    Along the rows and columns, the copies are the parts of a merge. Each batch axis becomes two, one for the originals
    and one for the copies, and `x` broadcasts along that of the copies.
    """
    rank = max(len(counts) - 2, len(layout.batch_shape))

    def padded(batch: Shape) -> Shape:
        return (1,) * (rank - len(batch)) + batch

    def doubled(pairs: Any) -> Shape:
        """The batch shape for `Rearrange`, from the pair `(originals, copies)` of each batch axis."""
        return (*(size for pair in pairs for size in (pair if interleaved else pair[::-1])), 1, 1)

    result_pairs = list(zip(padded(x.shape[:-2]), padded(counts[:-2]), strict=True))
    source = _reshaped_operand(x.blocks, x.layout, lambda batch: doubled((size, 1) for size in padded(batch)))
    layout_pairs = [
        pair if size == math.prod(pair) else (size, 1)
        for size, pair in zip(padded(layout.batch_shape), result_pairs, strict=True)
    ]
    rows, columns = (
        Partition(size, count, interleaved and count > 1)
        for size, count in zip(x.layout.shape, counts[-2:], strict=True)
    )
    operation = Rearrange(backend, (rows, columns), True, doubled(result_pairs))
    blocks = apply(operation, source, Operand(None, layout.reshape_batch(doubled(layout_pairs))))
    return blocks.reshape(
        np.broadcast_shapes(tuple(map(math.prod, result_pairs)), layout.batch_shape) + blocks.shape[-3:]
    )
