"""What kernels know at compile time about their operands and tiles."""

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
    ragged_rows: bool  # whether a tile can reach past the last row
    ragged_columns: bool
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
class Tiles:
    """How a kernel's work is cut up. Each kernel says what the sizes mean to it."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1  # of the pipeline that loads tiles ahead of their use
    swap: bool = False  # multiply the transposes, so that the longer side feeds wgmma's 64 rows
    tma: bool = False
    band: int = 1  # how far neighbouring programs spread, in tiles or blocks
    repeats: int = 1  # tiles for each program
    twins: bool = False  # whether a program computes two blocks of a product of sparse matrices
    splits: int = 1  # programs for each tile
    halves: bool = False  # whether a tile that is at most half full is computed at half the width
    registers: int | None = None  # the most for a thread, so that several programs fit a multiprocessor
    heads: int = 1  # query heads that share the rows of one tile
    cluster: int = 1  # programs that run together and share loads


@dataclasses.dataclass(frozen=True)
class Product:
    """`out = a @ b.T`, for Hopper's kernels and those of `ragged_dot`."""

    a: Matrix
    b: Matrix
    out: Matrix
    summed: int  # the batch numbers that are summed into one matrix
    jobs: int
    groups: int = 0  # in each matrix: of the blocks of a sparse result, or of rows
    turns: int = 0  # the most tiles that a matrix's groups of rows can make, one above another

    @property
    def search_steps(self) -> int:
        """The steps of a binary search among the groups and one more."""
        return self.groups.bit_length()


@dataclasses.dataclass(frozen=True)
class Cut:
    """How the rows, or the columns, of a whole matrix are dealt out to its parts."""

    length: int  # of a part
    parts: int = 1
    interleaved: bool = False  # whether the parts take turns. They are then copies of one matrix.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The order of a result's matrices, in which those that read the same data are worked on together."""

    order: BatchMap  # from a place in this order to a matrix
    together: int
    terms: int  # the batch numbers that are summed into one matrix


@dataclasses.dataclass(frozen=True)
class Way:
    """What the kernel that moves blocks knows about one axis."""

    cut: Cut
    part_map: BatchMap  # from a batch number to a part
    one_block: bool  # whether all of a tile's side comes from one block


@dataclasses.dataclass(frozen=True)
class Aim:
    """Where an index points: along the rows of the matrix aimed at, or across a batch of them."""

    size: int  # of the axis
    across_batch: bool
    # To the first matrix along the axis, and from there to the next: for the data, and for the tables.
    data_map: BatchMap
    data_stride: int
    table_map: BatchMap
    table_stride: int


@dataclasses.dataclass(frozen=True)
class Rows:
    """Dense rows that lie end to end, so that each may begin anywhere within a wide load."""

    count: int
    length: int
    data_map: BatchMap  # from the number of a row to the row of logits that it reads
    wide: bool  # whether offsets need 64 bits
    vector: int  # the entries of one aligned load

    @property
    def has_ends(self) -> bool:
        """Whether a row can have entries before its first whole vector, or after its last."""
        return self.length % self.vector != 0


@dataclasses.dataclass(frozen=True)
class Groups:
    """Dense rows, each cut into MX4 groups of which the last may be short."""

    count: int  # in all the rows
    size: int
    length: int  # of a row
    wide: bool  # whether offsets need 64 bits

    @property
    def in_a_row(self) -> int:
        return -(-self.length // self.size)
