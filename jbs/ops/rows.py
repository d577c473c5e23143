"""Operations on whole rows."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs import backends, checks, padding, tables
from jbs.array import BlockSparse, checked
from jbs.backends.operand import Operand
from jbs.layout import Layout
from jbs.ops.convert import to_dense, to_sparse
from jbs.ops.operation import Wanted, apply
from jbs.ops.spread import LineSums, line_sums, reduce_lines, spread
from jbs.sharding import batched
from jbs.tables import Table


def row_sum(x: BlockSparse) -> jax.Array:
    """The dense `[..., M]` sums of each row's stored entries, made in float32. An empty row gives 0.

    Example:
        >>> jbs.row_sum(jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 1, 0)))[15:17]
        Array([16., 32.], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype)
    return line_sums(backends.choice(), Operand(x.blocks, x.layout))[..., 0]


def row_max(x: BlockSparse) -> jax.Array:
    """The dense `[..., M]` maxima of each row's stored entries. An empty row gives -inf.

    As in `jnp.max`, NaN wins, and equal maxima share the gradient.

    Example:
        >>> jbs.row_max(jbs.to_sparse(-jnp.ones((32, 32)), jbs.Layout.from_mask([[0, 1], [0, 0]], 16)))[15:17]
        Array([ -1., -inf], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype)
    return apply(RowMax(backends.choice()), Operand(x.blocks, x.layout))[..., 0]


def map_rows(x: BlockSparse, fn: Callable[[jax.Array], jax.Array]) -> BlockSparse:
    """Applies `fn` to whole rows, with zeros for the absent entries, and keeps what falls on the layout of `x`.

    Args:
        x: `[..., M, N]`, of any dtype.
        fn: From `[..., rows, N]` to the same shape, treating each row alone: a normalisation, say. It is given the
            batch axes of `x`, and only the block rows that store something. Where those leave a gap, it sees a
            copy of a real row, so the values that it closes over keep finite gradients. If there is none, it sees
            the row 1, 2, 1, 2...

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
def _packed(layout: Layout) -> tuple[Layout, Table]:
    """`layout` without its empty block rows, with every block in the same slot; and which of its rows are real."""
    xp, (height, _), size = tables.namespace(layout), layout.shape, layout.block[0]
    is_filled = xp.diff(xp.asarray(layout.tables.row_starts)) > 0
    count = int(is_filled.sum(-1).max(initial=0)) if layout.is_static else min(layout.capacity, layout.grid[0])
    if count == layout.grid[0]:
        return layout, xp.repeat(is_filled, size, -1)[..., :height]
    kept, _ = tables.select(is_filled, count)
    places = tables.take(xp.cumsum(is_filled, -1, dtype=np.int32) - 1, layout.tables.rows)
    capacity = None if layout.is_static else layout.capacity
    packed = Layout.from_entries(places, layout.tables.columns, (count * size, layout.shape[1]), layout.block, capacity)
    rows = xp.repeat(kept, size, -1) * size + tables.arange_like(kept, count * size) % size
    return packed if layout.is_static else packed.flagged(layout.lost), (rows >= 0) & (rows < height)


@jax.jit
@batched(2, 1, gives=2)
def _without_gaps(rows: jax.Array, is_real: jax.Array) -> jax.Array:
    """`rows`, with a copy of the first real row in place of the others. The stand-in for none can be normalised."""
    is_real = jnp.broadcast_to(is_real, rows.shape[:-1])
    firsts = jnp.take_along_axis(jax.lax.stop_gradient(rows), is_real.argmax(-1)[..., None, None], -2)[..., 0, :]
    first = padding.first_real(firsts, is_real.any(-1), (1 + jnp.arange(rows.shape[-1]) % 2).astype(rows.dtype))
    return jnp.where(is_real[..., None], rows, padding.with_rank(first, rows.ndim))


class RowMax(LineSums):
    """The `[..., M, 1]` maxima of a sparse operand's rows."""

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        return reduce_lines(routines, operands[0], Operand(self.result(*operands)), maximum=True)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0], result

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        x, peaks = residuals
        is_peak = x.data == spread(self.backend, jax.lax.stop_gradient(peaks), x.layout)
        ties = line_sums(self.backend, Operand(is_peak.astype(jnp.int32), x.layout))
        shares = (cotangent.astype(jnp.float32) / jnp.maximum(ties, 1).astype(jnp.float32)).astype(cotangent.dtype)
        shares = spread(self.backend, jnp.where(jnp.isnan(peaks), jnp.nan, shares), x.layout)
        return [jnp.where(is_peak | jnp.isnan(shares), shares, 0)]
