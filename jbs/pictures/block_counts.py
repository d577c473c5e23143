"""`BlockCounts`: the numbers of full and partial blocks of one matrix, in each cell of a picture."""

import dataclasses
import math
from typing import Any

import numpy as np

from jbs.base.checks import Pair, Shape
from jbs.sparse.layout import Layout, grid_of

PARTIAL, FULL = 0, 1
COLOURS = "#e8912d", "#1f5fa8"  # partial, full
EMPTY_COLOUR = "#f0f0f0"
# The colour strength of a cell with a single block, so that a thin band shows however large the matrix is.
_FAINTEST = 0.5


@dataclasses.dataclass
class BlockCounts:
    """A cell is one block, or several if the grid has more than `max_cells` blocks along a side.

    Attributes:
        counts: `[2, cell rows, cell columns]`, the partial and the full blocks.
        entries: For a small matrix with partial blocks, which of its entries are set.
        is_exact: If False, a block that counts as partial may be empty or full.
    """

    shape: Pair
    block: Pair
    max_cells: int
    overflowed: bool = False
    entries: np.ndarray | None = None
    is_exact: bool = True

    def __post_init__(self) -> None:
        self.grid = grid_of(self.shape, self.block)
        self.cell = grid_of((max(self.grid[0], 1), max(self.grid[1], 1)), (self.max_cells, self.max_cells))
        self.counts = np.zeros((2, *grid_of(self.grid, self.cell)), np.int64)

    def add(self, kinds: Any, rows: Any, columns: Any, times: Any = 1) -> None:
        """Counts blocks by their coordinates. A row of -1 is an unused slot."""
        kinds, rows, columns, times = np.broadcast_arrays(kinds, rows, columns, times)
        used = rows >= 0
        cells = kinds[used].astype(int), rows[used] // self.cell[0], columns[used] // self.cell[1]
        np.add.at(self.counts.reshape(-1), np.ravel_multi_index(cells, self.counts.shape), times[used])

    @property
    def totals(self) -> dict[str, int]:
        partial, full = map(int, self.counts.sum((1, 2)))
        return {"full": full, "partial": partial, "empty": math.prod(self.grid) - full - partial}

    @property
    def strength(self) -> np.ndarray:
        """For each cell: 0 if all its blocks are empty, 1 if none is, and otherwise at least `_FAINTEST`."""
        sides = (np.diff([*range(0, size, step), size]) for size, step in zip(self.grid, self.cell, strict=True))
        share = self.counts.sum(0) / np.outer(*sides)
        return np.where(share > 0, _FAINTEST + (1 - _FAINTEST) * share, 0)


def pick(array: Any, batch_rank: int, index: Shape) -> np.ndarray:
    """Selects the matrix at batch `index` from an array with `batch_rank` batch axes, which may be broadcast."""
    trailing = index[len(index) - batch_rank :]
    return np.asarray(array)[tuple(min(at, size - 1) for at, size in zip(trailing, array.shape, strict=False))]


def coordinates_at(layout: Layout, index: Shape) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = (pick(table, len(layout.batch_shape), index) for table in layout.coordinates)
    return rows, columns


def of_layout(layout: Layout, index: Shape, max_cells: int, is_full: Any = True) -> BlockCounts:
    """The stored blocks of the matrix at `index`. `is_full` has a flag for each slot."""
    overflowed = bool(pick(layout.lost, len(layout.batch_shape), index))
    block_counts = BlockCounts(layout.shape, layout.block, max_cells, overflowed)
    block_counts.add(is_full, *coordinates_at(layout, index))
    return block_counts
