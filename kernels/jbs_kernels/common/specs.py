"""Compile-time descriptions of a kernel's operands: shapes, strides, block sizes and batch broadcasting."""

import dataclasses
from typing import Any, Protocol

# Maps a kernel's batch index to a matrix of one array, which may broadcast. The matrix's index is the sum of
# `batch // divisor % size * stride` over the map's `(divisor, size, stride)` entries.
type BatchMap = tuple[tuple[int, int, int], ...]


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A batch of dense or block-sparse matrices. Sizes are those after any transposition."""

    rows: int
    columns: int
    transposed: bool  # whether memory holds the transpose
    data_map: BatchMap  # from a batch index to a matrix of the data
    wide: bool  # whether offsets need 64 bits
    partial_rows: bool  # whether a tile can reach past the last row
    partial_columns: bool
    tma: bool = False  # whether the kernel is given a TMA descriptor in place of a pointer
    clipped: bool = False  # whether each TMA copy chooses the row at which it stops; see `hopper.gemm.tma_coordinates`
    sparse: bool = False
    table_map: BatchMap = ()  # from a batch index to a layout's indices, or to a grouped GEMM's group bounds
    capacity: int = 0  # the number of slots for blocks in each matrix
    block_rows: int = 1
    block_columns: int = 1

    @property
    def grid_rows(self) -> int:
        return -(-self.rows // self.block_rows)

    @property
    def grid_columns(self) -> int:
        return -(-self.columns // self.block_columns)

    @property
    def search_steps(self) -> int:
        """The number of steps in a binary search of the longest possible block row."""
        return min(self.capacity, self.grid_columns).bit_length()

    @property
    def column_bits(self) -> int:
        return self.block_columns.bit_length() - 1

    @property
    def panel(self) -> tuple[int, int]:
        """The shape of what lies contiguous in memory: a block, or a whole dense matrix."""
        return (self.block_rows, self.block_columns) if self.sparse else (self.rows, self.columns)

    @property
    def panel_size(self) -> int:
        return self.panel[0] * self.panel[1]

    @property
    def entries(self) -> int:
        """How many entries the blocks of one sparse matrix hold."""
        return self.capacity * self.panel_size

    @property
    def row_stride(self) -> int:
        return 1 if self.transposed else self.panel[1]

    @property
    def column_stride(self) -> int:
        return self.panel[0] if self.transposed else 1


@dataclasses.dataclass(frozen=True)
class Rows:
    """A batch of dense matrices with contiguous rows. Those of several matrices may be interleaved, as heads are."""

    starts: BatchMap  # from a batch index to the first element of its matrix
    pitch: int  # the elements from one row to the next
    wide: bool  # whether offsets need 64 bits


@dataclasses.dataclass(frozen=True)
class RowTree:
    """The rows of a batch of sparse matrices, and the levels of pieces into which the long ones are cut."""

    matrix: Matrix
    matrices: int
    sizes: tuple[int, ...]  # for each level of pieces, how many blocks, or pieces of the level below, make one
    spans: tuple[int, ...]  # 1, and then how many blocks a piece of each level covers
    heights: tuple[int, ...]  # the rows of the result, and then those of each level's partial results


@dataclasses.dataclass(frozen=True)
class CsrReduction:
    """A reduction of each row of a sparse matrix, as `csr_reduce_kernel` takes it."""

    tree: RowTree
    values: Rows | None  # as a matrix of one column
    in_order: bool  # whether the values lie in the order of the rows, which for a transposed matrix takes a copy
    dense: Rows | None
    partner: Rows | None
    dots: Rows | None
    out: Rows
    width: int  # the columns of the result
    maximum: bool
    skips_zeros: bool


class Epilogue(Protocol):
    """A dataclass that says what a GEMM does with each finished tile. `jbs_kernels.common.epilogue` calls it."""

    @property
    def function(self) -> Any:
        """A device function of `(tiles, columns, row_values, epilogue)`.

        It returns the tiles to store, and vectors with a value for each row. It must create no tile of its own, since
        in Gluon that would need a layout.
        """


@dataclasses.dataclass(frozen=True)
class Gemm:
    """The problem `out = a @ b.T`, as Hopper's GEMM kernels and the grouped GEMM kernels take it."""

    a: Matrix
    b: Matrix
    out: Matrix
    summed: int  # how many batch indices are summed into each matrix of the result
    work_tiles: int
    groups: int = 0  # for each matrix, the number of groups of blocks (SDDMM) or groups of rows (grouped GEMM)
    max_tiles_m: int = 0  # in a grouped GEMM, an upper bound on a matrix's number of tiles along M
    gathers: bool = False  # whether the grouped rows of A are read through a list of row indices
    terms: int = 1  # how many products, each with its own A and B, are summed
    sides: int = 1  # how many matrices B one A is multiplied by, side by side in a tile
    splits: int = 1  # split-K: if over 1, each matrix of the result is the sum over one part of K
    bias_map: BatchMap = ()  # from a batch index to the biases of all the groups
    epilogue: Epilogue | None = None
    in_place: bool = False  # whether a portable kernel takes its outputs as one tuple

    @property
    def search_steps(self) -> int:
        """The number of steps in a binary search of the groups, and of the rows before and after them."""
        return (self.groups + 1).bit_length()


@dataclasses.dataclass(frozen=True)
class BatchSchedule:
    """An order of the result's matrices in which those that read the same data are computed at the same time."""

    order: BatchMap  # from a position in this order to a matrix
    group_size: int  # how many consecutive matrices in this order read the same data
    summed: int  # how many batch indices are summed into each matrix of the result
