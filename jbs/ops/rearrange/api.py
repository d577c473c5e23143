"""Tiling, repeating, splitting, merging and a change of layout. All are one move between matrices and their parts."""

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
from jbs_kernels.rearrange.specs import Cut


def relayout(x: BlockSparse, layout: Layout) -> BlockSparse:
    """`x` on another pattern or block size. Blocks that `layout` lacks are dropped, and new ones are zero.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((64, 64)), jbs.layouts.banded((64, 64), 16, 0, 0))
        >>> jbs.relayout(x, x.layout.with_block(32))
        BlockSparse(float32[64, 64], block=(32, 32), nnz=2)
    """
    x = checked("x", x)
    _check_target("layout", layout, x.shape)
    return _moved(x, layout, _cuts(x.layout), merges=True)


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
    return _moved(x, layout, _cuts(layout, axis, parts), merges=False, parts_axis=axis)


def merge(x: BlockSparse, axis: int = -1) -> BlockSparse:
    """Undoes `split`: `[..., parts, M, N]` becomes `[..., M, parts * N]` or, with `axis=-2`, `[..., parts * M, N]`.

    A positive `axis` counts the axes of the result, so that it is the one that `split` was given.

    Example:
        >>> jbs.merge(jbs.split(jbs.from_dense(jnp.eye(64), 16), 2))
        BlockSparse(float32[64, 64], block=(16, 16), nnz=4)
    """
    if checked("x", x).ndim < 3:
        raise ValueError(f"x must be [..., parts, M, N], got shape {x.shape}")
    axis, parts = _matrix_axis(axis, x.ndim - 1), x.shape[-3]
    layout = part_layouts.merged(x.layout.reshape_batch(x.layout.batch_shape or (1,)), axis, parts)
    return _moved(x, layout, _cuts(x.layout, axis, parts), merges=True, parts_axis=axis)


def tile(x: BlockSparse, reps: int | Sequence[int], *, out_layout: Layout | None = None) -> BlockSparse:
    """Lays copies of `x` end to end along each axis, as `jnp.tile` does.

    Args:
        x: Any dtype.
        reps: The number of copies along each of the last axes. Further ones add batch axes.
        out_layout: The result's layout, of any block size. By default, the blocks that the copies touch.

    Example:
        >>> jbs.tile(jbs.from_dense(jnp.eye(32), 16), (3, 1, 2))
        BlockSparse(float32[3, 32, 64], block=(16, 16), nnz=4)
    """
    counts = [checks.count("reps", count) for count in (reps if np.iterable(reps) else [reps])]
    return _copied(x, [1] * (checked("x", x).ndim - len(counts)) + counts, False, out_layout)


def repeat(x: BlockSparse, repeats: int, axis: int, *, out_layout: Layout | None = None) -> BlockSparse:
    """Repeats each matrix, row or column in place, as `jnp.repeat` does.

    Args:
        x: Any dtype.
        repeats: The number of copies, the same for all.
        axis: Any axis.
        out_layout: The result's layout, of any block size. By default, the blocks that the copies touch.

    Example:
        >>> jbs.repeat(jbs.from_dense(jnp.eye(32), 16), 3, axis=0)
        BlockSparse(float32[96, 32], block=(16, 16), nnz=6)
    """
    counts = [1] * checked("x", x).ndim
    counts[checks.axis_from_end(axis, x.ndim)] = checks.count("repeats", repeats)
    return _copied(x, counts, True, out_layout)


def _matrix_axis(axis: Any, ndim: int) -> int:
    if (from_end := checks.axis_from_end(axis, ndim)) < -2:
        raise ValueError(f"axis must be that of the rows or the columns, -2 or -1, got {axis}")
    return from_end


def _check_target(name: str, layout: Any, shape: Shape) -> None:
    if checked_layout(name, layout).shape != shape[-2:]:
        raise ValueError(f"{name} must have the result's shape {shape[-2:]}, got {layout.shape}")
    checks.broadcast_batches(**{"the result": shape[:-2], name: layout.batch_shape})


def _cuts(part: Layout, axis: int = -1, parts: int = 1) -> tuple[Cut, Cut]:
    return Cut(part.shape[0], parts if axis == -2 else 1), Cut(part.shape[1], parts if axis == -1 else 1)


def _on_batch(blocks: jax.Array | None, layout: Layout, arrange: Any) -> Operand:
    """An operand whose batch shapes are those that `arrange` makes of them."""
    data = None if blocks is None else blocks.reshape(arrange(blocks.shape[:-3]) + blocks.shape[-3:])
    return Operand(data, layout.reshape_batch(arrange(layout.batch_shape)))


@functools.partial(jax.jit, static_argnames=("backend", "cuts", "merges", "parts_axis"))
def _move(
    x: BlockSparse,
    layout: Layout,
    backend: backends.Choice,
    cuts: tuple[Cut, Cut],
    merges: bool,
    parts_axis: int | None,
) -> jax.Array:
    def whole(batch: Shape) -> Shape:
        return (*batch, 1, 1)

    def parts(batch: Shape) -> Shape:
        batch = batch or (1,)
        return (*batch, 1) if parts_axis == -2 else (*batch[:-1], 1, batch[-1])

    sides = (whole, whole) if parts_axis is None else (parts, whole) if merges else (whole, parts)
    blocks = apply(
        Rearrange(backend, cuts, merges), _on_batch(x.blocks, x.layout, sides[0]), _on_batch(None, layout, sides[1])
    )
    return blocks.squeeze((-5, -4)) if merges else jax.lax.collapse(blocks, -5, -3)


def _moved(
    x: BlockSparse, layout: Layout, cuts: tuple[Cut, Cut], *, merges: bool, parts_axis: int | None = None
) -> BlockSparse:
    """`x` on `layout`. One of them has the parts along `parts_axis` on its last batch axis, unless that is None."""
    return BlockSparse(_move(x, layout, backends.choice(), cuts, merges, parts_axis), layout)


def _copied(x: BlockSparse, counts: list[int], interleaved: bool, out_layout: Layout | None) -> BlockSparse:
    """Tiles or repeats. Along the rows and columns the copies are parts; a batch axis becomes two, and broadcasts."""
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    shape = tuple(checks.count("the result's size", size * count) for size, count in zip(sizes, counts, strict=True))
    checks.count("the number of matrices", math.prod(shape[:-2]))
    if out_layout is None:
        out_layout = _layout_of_copies(x.layout, counts, interleaved)
    _check_target("out_layout", out_layout, shape)
    return BlockSparse(_copies(x, out_layout, backends.choice(), tuple(counts), interleaved), out_layout)


@batched(1)
def _layout_of_copies(layout: Layout, counts: list[int], interleaved: bool) -> Layout:
    for axis in (-2, -1):
        if counts[axis] != 1 and interleaved:
            layout = part_layouts.stretched(layout, axis, counts[axis])
        elif counts[axis] != 1:
            layout = part_layouts.merged(layout.reshape_batch((*layout.batch_shape, 1)), axis, counts[axis])
    xp, built = block_csr.namespace(layout), layout.tables
    for axis, (size, count) in enumerate(zip(layout.batch_shape[::-1], counts[-3::-1], strict=False)):
        if size != 1 != count:
            along = len(layout.batch_shape) - 1 - axis
            copies = (xp.expand_dims(t, along + interleaved).repeat(count, along + interleaved) for t in built)
            built = block_csr.BlockIndices(
                *(t.reshape(*t.shape[:along], size * count, *t.shape[along + 2 :]) for t in copies)
            )
    return layout if built is layout.tables else layout.with_tables(built)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@batched(3, 1, gives=3)
def _copies(x: BlockSparse, layout: Layout, backend: backends.Choice, counts: Shape, interleaved: bool) -> jax.Array:
    rank = max(len(counts) - 2, len(layout.batch_shape))

    def padded(batch: Shape) -> Shape:
        return (1,) * (rank - len(batch)) + batch

    def doubled(pairs: Any) -> Shape:
        """A batch shape from each axis's number of originals and of copies."""
        return (*(size for pair in pairs for size in (pair if interleaved else pair[::-1])), 1, 1)

    full = list(zip(padded(x.shape[:-2]), padded(counts[:-2]), strict=True))
    source = _on_batch(x.blocks, x.layout, lambda batch: doubled((size, 1) for size in padded(batch)))
    theirs = [
        pair if size == math.prod(pair) else (size, 1)
        for size, pair in zip(padded(layout.batch_shape), full, strict=True)
    ]
    rows, columns = (
        Cut(size, count, interleaved and count > 1) for size, count in zip(x.layout.shape, counts[-2:], strict=True)
    )
    move = Rearrange(backend, (rows, columns), True, doubled(full))
    blocks = apply(move, source, Operand(None, layout.reshape_batch(doubled(theirs))))
    return blocks.reshape(np.broadcast_shapes(tuple(map(math.prod, full)), layout.batch_shape) + blocks.shape[-3:])
