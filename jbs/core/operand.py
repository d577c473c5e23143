"""Operand: the one form in which operations hand a dense or sparse matrix to a backend."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.sparse import block_csr
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Layout

# Up to this many grid cells for each slot, a dense slot grid is still small compared with large blocks.
_CELLS_PER_SLOT = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A batch of matrices. Unlike in a BlockSparse, the data and the layout broadcast against each other.

    Attributes:
        data: `[..., M, N]` if dense, and `[..., capacity, bm, bn]` if sparse. It is a `ShapeDtypeStruct` in an operand
            that describes a result, and None in one that carries only a layout.
        layout: None if dense.
        transposed: Whether the logical matrix is the transpose of the one in memory. `shape`, `block`, `coordinates`
            and `csr` describe the logical matrix.
    """

    data: Any
    layout: Layout | None = None
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def T(self) -> Operand:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def is_sparse(self) -> bool:
        return self.layout is not None

    @property
    def pattern(self) -> Layout:
        """The layout of an operand that is known to be sparse."""
        assert self.layout is not None
        return self.layout

    @property
    def data_batch(self) -> Shape:
        return () if self.data is None else self.data.shape[: -3 if self.is_sparse else -2]

    @property
    def layout_batch(self) -> Shape:
        return () if self.layout is None else self.layout.batch_shape

    @property
    def shape(self) -> Pair:
        return self.oriented(self.data.shape[-2:] if self.layout is None else self.layout.shape)

    @property
    def block(self) -> Pair:
        return self.oriented(self.pattern.block)

    @property
    def slots_per_row(self) -> float:
        """The mean number of slots in a block row."""
        return self.pattern.capacity / self.oriented(self.pattern.grid)[0]

    @property
    def coordinates(self) -> tuple[IndexArray, IndexArray]:
        """Each slot's block row and block column."""
        return self.oriented(self.pattern.coordinates)

    @property
    def csr(self) -> tuple[IndexArray, ...]:
        """The block CSR indices, `(row starts, block columns)`.

        For a transposed operand these are the layout's CSC indices, and a third array gives the slot of each block.
        """
        tables = self.pattern.tables
        if self.transposed:
            return tables.column_starts, tables.column_rows, tables.column_slots
        return tables.row_starts, tables.columns

    def oriented(self, pair: Any) -> Any:
        """Swaps a `(rows, columns)` pair if the operand is transposed: from memory order to logical order, or back."""
        return pair[::-1] if self.transposed else pair


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vectors(Operand):
    """A dense `[..., N]` array, all of whose other axes are batch axes."""

    @property
    def data_batch(self) -> Shape:
        return self.data.shape[:-1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack(Operand):
    """Dense `[..., G, M, N]` matrices, one for each group of another operand's rows."""

    @property
    def data_batch(self) -> Shape:
        return self.data.shape[:-3]


def joint_batch(*operands: Operand) -> Shape:
    """The batch shape that the data and layouts of all the operands broadcast to."""
    return np.broadcast_shapes(*(batch for x in operands for batch in (x.data_batch, x.layout_batch)))


def has_small_blocks(*operands: Operand) -> bool:
    """Whether some operand is sparse, with blocks that are too small for the tensor cores."""
    return any(x.is_sparse and x.pattern.has_small_blocks for x in operands)


def goes_by_entries(*operands: Operand) -> bool:
    """Whether arithmetic on the operands goes entry by entry, because of their blocks or the dtype of the first."""
    return has_small_blocks(*operands) or operands[0].data.dtype not in checks.FLOATS


def of_one_rank(*operands: Operand) -> list[Operand]:
    """Gives every layout as many batch axes as the data. A static layout may have had fewer."""
    rank = max(len(batch) for x in operands for batch in (x.data_batch, x.layout_batch))
    return [
        dataclasses.replace(x, layout=x.pattern.reshape_batch((1,) * (rank - len(x.layout_batch)) + x.layout_batch))
        for x in operands
    ]


def sum_dtype(dtype: Any) -> np.dtype:
    """The accumulator's dtype for values of `dtype`: the same, or a 32-bit one if `dtype` is narrower."""
    if np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def sparse_result(batch: Shape, layout: Layout, dtype: Any) -> Operand:
    """Describes a result on `layout`."""
    return Operand(jax.ShapeDtypeStruct((*batch, layout.capacity, *layout.block), dtype), layout)


def dense_result(batch: Shape, shape: Pair, dtype: Any) -> Operand:
    """Describes a dense result."""
    return Operand(jax.ShapeDtypeStruct((*batch, *shape), dtype))


def slot_map(x: Operand) -> tuple[IndexArray, ...]:
    """The arrays in which a kernel finds a block's slot from its coordinates.

    This is the dense slot grid of the matrix as it lies in memory or, if that would be large, `x.csr` for a binary
    search.
    """
    per_slot = min(_CELLS_PER_SLOT, math.prod(x.block))
    if math.prod(x.pattern.grid) <= min(per_slot * x.pattern.capacity, checks.MAX_EXTENT):
        return (block_csr.slot_grid(x.pattern.tables),)
    return x.csr


def without_axis(batch: Shape, axis: int) -> Shape:
    """`batch` with size 1 along `axis`, if that is a batch axis. `axis` counts from the end of the dense shape."""
    return tuple(1 if batch_axis == axis + 2 else batch[batch_axis] for batch_axis in range(-len(batch), 0))
