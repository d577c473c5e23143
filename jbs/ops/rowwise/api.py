"""Row-wise softmax, sums and maxima, and broadcast additions at the stored entries."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.masks.kinds import Causal
from jbs.masks.mask import MaskLike, as_mask, lower
from jbs.masks.rule import Rule
from jbs.ops.convert.api import to_dense, to_sparse
from jbs.ops.rearrange.api import relayout
from jbs.ops.rowwise.operations import BroadcastAdd, RowMax, Softmax, row_sums
from jbs.sparse import block_csr, padding
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Layout


def softmax(x: BlockSparse, *, where: BlockSparse | MaskLike | None = None) -> BlockSparse:
    """Softmax along each row, over its stored entries, computed in at least float32.

    A row with nothing to normalise (no stored entry, or only masked ones and -inf) gives zeros.

    Args:
        x: `[..., M, N]`, in float64, float32, bfloat16 or float16.
        where: A boolean BlockSparse, whose absent entries count as False, or any mask that `attention` takes, for which
            the last batch axis of `x` counts as the heads. Entries that it excludes give 0, whatever they hold.

    Example:
        >>> x = jbs.to_sparse(jnp.zeros((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.softmax(x, where=jbs.masks.causal()))[17, 15:19]
        Array([0. , 0.5, 0.5, 0. ], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype, or_float64=True)
    if isinstance(where, BlockSparse):
        return BlockSparse(_where_set(Softmax(backends.choice(), False), x, _on_layout_of(x, where)), x.layout)
    mask = None if where is None else as_mask("where", where)
    if mask is None or isinstance(mask, Causal):
        return BlockSparse(apply(Softmax(backends.choice(), mask is not None), Operand(x.blocks, x.layout)), x.layout)
    rule = lower(mask, x.layout.shape, batch=x.shape[:-3], heads=x.shape[-3] if len(x.shape) > 2 else 1)
    checks.adds_no_axis("where", rule.batch_shape, "x", x.shape[:-2])
    checks.broadcast_batches(x=x.shape[:-2], where=rule.batch_shape)
    return BlockSparse(_masked(Softmax(backends.choice(), False), x, rule), x.layout)


def _on_layout_of(x: BlockSparse, where: BlockSparse) -> BlockSparse:
    if checked("where", where).dtype != jnp.bool_:
        raise TypeError(
            f"where must be boolean, got {where.dtype}; pass a comparison such as where.map(lambda x: x != 0)"
        )
    if where.layout.shape != x.layout.shape:
        raise ValueError(f"where must end in x's shape {x.layout.shape}, got {where.shape}")
    checks.adds_no_axis("where", where.shape[:-2], "x", x.shape[:-2])
    checks.broadcast_batches(x=x.shape[:-2], where=where.shape[:-2])
    if where.layout == x.layout:
        return where
    blocks, layout = relayout(where, x.layout)
    return BlockSparse(blocks, layout if where.layout.is_static else layout.flagged(where.layout.lost))


@functools.partial(jax.jit, static_argnums=0)
@batched(None, 3, 3, gives=3)
def _where_set(operation: Softmax, x: BlockSparse, where: BlockSparse) -> jax.Array:
    return _where_visible(operation, x, where.blocks, padding.overflow_flags(where.layout))


@functools.partial(jax.jit, static_argnums=0)
@batched(None, 3, 2, gives=3)
def _masked(operation: Softmax, x: BlockSparse, rule: Rule) -> jax.Array:
    if x.blocks.size == 0 or 0 in rule.shape:
        return apply(operation, Operand(x.blocks, x.layout))
    (rows, columns), block = x.layout.sealed().coordinates, x.layout.block
    return _where_visible(operation, x, rule.visible(rows * block[0], columns * block[1], block), rule.overflow)


def _where_visible(operation: Softmax, x: BlockSparse, visible: jax.Array, lost: list[jax.Array]) -> jax.Array:
    """Masks both the input and the output, so that NaN at an excluded entry reaches neither result nor gradient."""
    rank = max(x.blocks.ndim, visible.ndim)
    visible = padding.with_rank(visible, rank)
    y = apply(operation, Operand(jnp.where(visible, padding.with_rank(x.blocks, rank), -jnp.inf), x.layout))
    flags = padding.any_flag(y.shape[:-3], lost + padding.overflow_flags(x.layout))
    return padding.poison(jnp.where(visible, y, 0), flags)


def row_sum(x: BlockSparse) -> jax.Array:
    """Sums the stored entries of each row in at least 32 bits, into a dense `[..., M]` array. An empty row gives 0.

    Example:
        >>> jbs.row_sum(jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 1, 0)))[15:17]
        Array([16., 32.], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype, or_float64=True)
    return row_sums(backends.choice(), Operand(x.blocks, x.layout))[..., 0]


def row_max(x: BlockSparse) -> jax.Array:
    """The dense `[..., M]` maxima of each row's stored entries. An empty row gives -inf.

    As in `jnp.max`, a row with NaN gives NaN, and equal maxima share the gradient.

    Example:
        >>> jbs.row_max(jbs.to_sparse(-jnp.ones((32, 32)), jbs.Layout.from_mask([[0, 1], [0, 0]], 16)))[15:17]
        Array([ -1., -inf], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype, or_float64=True)
    return apply(RowMax(backends.choice()), Operand(x.blocks, x.layout))[..., 0]


def map_rows(x: BlockSparse, fn: Callable[[jax.Array], jax.Array]) -> BlockSparse:
    """Applies `fn` to whole dense rows, and keeps the results at the stored entries of `x`.

    `fn` sees zeros for the absent entries. It is given the batch axes of `x`, and only the block rows that store a
    block. Where that leaves rows to spare, as when one matrix has fewer such block rows than another, they hold a copy
    of a real row, so that the values which `fn` closes over keep finite gradients. If there is no real row, they hold
    1, 2, 1, 2...

    Args:
        x: `[..., M, N]`, of any dtype.
        fn: Maps `[..., rows, N]` to the same shape, and must treat each row independently, as a normalisation does.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 1, 0))
        >>> jbs.to_dense(jbs.map_rows(x, lambda rows: rows / rows.sum(-1, keepdims=True)))[15:17, 0]
        Array([0.0625 , 0.03125], dtype=float32)
    """
    layout = checked("x", x).layout
    packed, is_real = _packed(layout)
    rows = to_dense(BlockSparse(x.blocks, packed))
    if rows.size and (checks.is_traced(is_real) or not is_real.all()):
        rows = _without_gaps(rows, is_real)
    result = jnp.asarray(fn(rows))
    if result.shape != rows.shape:
        raise ValueError(f"fn must keep the shape of its rows, but it turned {rows.shape} into {result.shape}")
    blocks = to_sparse(result, packed).blocks
    return BlockSparse(
        blocks if packed is layout or layout.shape[0] % layout.block[0] == 0 else padding.clean(blocks, layout), layout
    )


@batched(1)
def _packed(layout: Layout) -> tuple[Layout, IndexArray]:
    """Drops the empty block rows of `layout`, keeping every block in its slot. Also returns which rows are real."""
    xp, (height, _), size = block_csr.namespace(layout), layout.shape, layout.block[0]
    is_filled = xp.diff(xp.asarray(layout.tables.row_starts)) > 0
    count = int(is_filled.sum(-1).max(initial=0)) if layout.is_static else min(layout.capacity, layout.grid[0])
    if count == layout.grid[0]:
        return layout, xp.repeat(is_filled, size, -1)[..., :height]
    kept, _ = block_csr.select(is_filled, count)
    packed_rows = block_csr.take(xp.cumsum(is_filled, -1, dtype=np.int32) - 1, layout.tables.rows)
    capacity = None if layout.is_static else layout.capacity
    packed = Layout.from_entries(
        packed_rows, layout.tables.columns, (count * size, layout.shape[1]), layout.block, capacity
    )
    rows = xp.repeat(kept, size, -1) * size + block_csr.arange_like(kept, count * size) % size
    return packed if layout.is_static else packed.flagged(layout.lost), (rows >= 0) & (rows < height)


@jax.jit
@batched(2, 1, gives=2)
def _without_gaps(rows: jax.Array, is_real: jax.Array) -> jax.Array:
    """Replaces each row that is not real by a copy of the first real one.

    If there is none, it uses 1, 2, 1, 2..., which is safe to normalise.
    """
    is_real = jnp.broadcast_to(is_real, rows.shape[:-1])
    firsts = jnp.take_along_axis(rows, is_real.argmax(-1)[..., None, None], -2)[..., 0, :]
    first = padding.first_real(firsts, is_real.any(-1), (1 + jnp.arange(rows.shape[-1]) % 2).astype(rows.dtype))
    return jnp.where(is_real[..., None], rows, padding.with_rank(padding.as_filler(first), rows.ndim))


def row_add(x: BlockSparse, v: ArrayLike) -> BlockSparse:
    """Adds `v[..., i]` to the stored entries of row `i`. Batch axes broadcast.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.row_add(x, jnp.arange(32.0)))[3, 15:17]
        Array([4., 0.], dtype=float32)
    """
    return _add_to_rows(x, v, subtracts=False)


def row_sub(x: BlockSparse, v: ArrayLike) -> BlockSparse:
    """Subtracts `v[..., i]` from the stored entries of row `i`. Batch axes broadcast."""
    return _add_to_rows(x, v, subtracts=True)


def add_stored(x: BlockSparse, dense: ArrayLike) -> BlockSparse:
    """Adds a dense array that broadcasts against `x`, such as a bias. It is read only at the stored entries.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.add_stored(x, jnp.arange(32.0)))[3, 15:17]
        Array([16.,  0.], dtype=float32)
    """
    x, given = checked("x", x), checks.dense_array("dense", dense)
    array = padding.with_rank(given, max(given.ndim, 2))
    if not checks.broadcasts_to(array.shape[-2:], x.layout.shape):
        raise ValueError(f"dense must broadcast against x's shape {x.shape}, got shape {given.shape}")
    checks.broadcast_batches(x=x.shape[:-2], dense=array.shape[:-2])
    return _broadcast_add(Operand(x.blocks, x.layout), Operand(array), x.layout, subtracts=False)


def broadcast_add(u: ArrayLike, v: ArrayLike, layout: Layout) -> BlockSparse:
    """`u[..., i] + v[..., j]` at each stored entry `(i, j)` of `layout`. Batch axes broadcast; integers work too."""
    return _outer_sum(u, v, layout, subtracts=False)


def broadcast_sub(u: ArrayLike, v: ArrayLike, layout: Layout) -> BlockSparse:
    """`u[..., i] - v[..., j]` at each stored entry `(i, j)` of `layout`. Batch axes broadcast; integers work too.

    Example:
        >>> places = jnp.arange(32)
        >>> jbs.to_dense(jbs.broadcast_sub(places, places, jbs.layouts.banded((32, 32), 16, 0, 0)))[20, 14:18]
        Array([0, 0, 4, 3], dtype=int32)
    """
    return _outer_sum(u, v, layout, subtracts=True)


def _vector(name: str, value: ArrayLike, size: int, axis_name: str) -> jax.Array:
    vector = checks.dense_array(name, value, min_ndim=1)
    if vector.shape[-1] != size:
        raise ValueError(f"{name} must be [..., {size}], a value for each {axis_name}, got shape {vector.shape}")
    return vector


def _add_to_rows(x: BlockSparse, v: ArrayLike, subtracts: bool) -> BlockSparse:
    vector = _vector("v", v, checked("x", x).shape[-2], "row")
    checks.broadcast_batches(x=x.shape[:-2], v=vector.shape[:-1])
    return _broadcast_add(Operand(x.blocks, x.layout), Operand(vector[..., None]), x.layout, subtracts)


def _outer_sum(u: ArrayLike, v: ArrayLike, layout: Layout, subtracts: bool) -> BlockSparse:
    rows, columns = checked_layout("layout", layout).shape
    left, right = _vector("u", u, rows, "row"), _vector("v", v, columns, "column")
    checks.broadcast_batches(u=left.shape[:-1], v=right.shape[:-1], layout=layout.batch_shape)
    return _broadcast_add(Operand(left[..., None]), Operand(right[..., None, :]), layout, subtracts)


def _broadcast_add(a: Operand, b: Operand, layout: Layout, subtracts: bool) -> BlockSparse:
    dtype = jnp.result_type(a.data, b.data)
    if subtracts and dtype == jnp.bool_:
        raise TypeError("both sides of the subtraction are bool; convert one with astype")
    a, b = (dataclasses.replace(x, data=x.data.astype(dtype)) for x in (a, b))
    return BlockSparse(apply(BroadcastAdd(backends.choice(), subtracts), a, b, Operand(None, layout)), layout)
