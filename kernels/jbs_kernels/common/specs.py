"""What kernels know at compile time about their operands."""

import dataclasses

# Maps a kernel's batch number to a matrix of one array, which may broadcast: the sum of
# `number // divisor % size * stride` over its `(divisor, size, stride)` terms.
type BatchMap = tuple[tuple[int, int, int], ...]


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A batch of dense or block-sparse matrices. Sizes are those after any transposition."""

    rows: int
    columns: int
    transposed: bool  # whether memory holds the transpose
    data_map: BatchMap
    wide: bool  # whether offsets need 64 bits
    partial_rows: bool  # whether a tile can reach past the last row
    partial_columns: bool
    tma: bool = False  # whether the kernel is given a TMA descriptor in place of a pointer
    clipped: bool = False  # whether that descriptor can stop at any row in memory
    sparse: bool = False
    table_map: BatchMap = ()
    capacity: int = 0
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
        """The steps of a binary search along the longest possible block row."""
        return min(self.capacity, self.grid_columns).bit_length()

    @property
    def panel(self) -> tuple[int, int]:
        """The shape of what lies contiguous in memory: a block, or a whole dense matrix."""
        return (self.block_rows, self.block_columns) if self.sparse else (self.rows, self.columns)

    @property
    def panel_size(self) -> int:
        return self.panel[0] * self.panel[1]

    @property
    def row_stride(self) -> int:
        return 1 if self.transposed else self.panel[1]

    @property
    def column_stride(self) -> int:
        return self.panel[0] if self.transposed else 1


@dataclasses.dataclass(frozen=True)
class Gemm:
    """`out = a @ b.T`, for Hopper's kernels and those of `ragged_dot`."""

    a: Matrix
    b: Matrix
    out: Matrix
    summed: int  # the batch numbers that are summed into one matrix
    work_tiles: int
    groups: int = 0  # in each matrix: of the blocks of a sparse result, or of rows
    tile_rows: int = 0  # the most tiles that a matrix's groups of rows can make, one above another

    @property
    def search_steps(self) -> int:
        """The steps of a binary search among the groups and one more."""
        return self.groups.bit_length()


@dataclasses.dataclass(frozen=True)
class BatchSchedule:
    """The order of a result's matrices, in which those that read the same data are worked on together."""

    order: BatchMap  # from a place in this order to a matrix
    together: int
    terms: int  # the batch numbers that are summed into one matrix
