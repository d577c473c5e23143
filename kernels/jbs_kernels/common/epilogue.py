"""The GEMM epilogue hook, which both the portable and the Gluon kernels call on each finished float32 tile.

First each column's bias is added. Then `SPEC.epilogue` turns the tiles into those that are stored, and may also reduce
each of their rows.
"""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, clamp


class EpilogueInputs(NamedTuple):
    """Each field is a tuple of pointers, and may be empty."""

    biases: tl.tuple  # `[groups, columns]`, for each side of B
    row_values: tl.tuple  # for the epilogue's function, with the rows numbered through the whole batch
    adds: tl.tuple  # one integer, which is not 0 if tiles are added to what the result holds


@triton.jit
def load_row_values(inputs: EpilogueInputs, rows: tl.tensor, end: tl.tensor) -> tl.tuple:
    return [tl.load(values_ptr + rows, rows < end, 0) for values_ptr in inputs.row_values]


@triton.jit
def adds_to_result(inputs: EpilogueInputs) -> tl.tensor:
    return tl.load(inputs.adds[0]) != 0 if len(inputs.adds) > 0 else False


@triton.jit
def add_biases(
    tiles: tl.tuple, inputs: EpilogueInputs, batch: tl.tensor, group: tl.tensor, columns: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    if len(inputs.biases) > 0:
        vector = batch_index(batch, SPEC.bias_map).to(tl.int64) * SPEC.groups + clamp(group, SPEC.groups - 1)
        sums: tl.tuple = ()
        for side in tl.static_range(len(tiles)):
            bias = tl.load(inputs.biases[side] + vector * SPEC.out.columns + columns, columns < SPEC.out.columns, 0)
            sums = sums + (tiles[side] + bias.to(tl.float32),)
        tiles = sums
    return tiles


@triton.jit
def apply(tiles: tl.tuple, columns: tl.tensor, row_values: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Returns the tiles to store, and the reductions of their rows."""
    if SPEC.epilogue is None:
        results = tiles, ()
    else:
        results = SPEC.epilogue.function(tiles, columns, [values[:, None] for values in row_values], SPEC.epilogue)
    return results


@triton.jit
def store_reductions(
    out_ptrs: tl.tuple,
    reductions: tl.tuple,
    rows: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Stores a tile's reductions in `out_ptrs[0]`, which is `[reductions, tile columns, rows]` and has no batch."""
    TILES_N: tl.constexpr = (SPEC.out.columns + WIDTH - 1) // WIDTH
    if len(reductions) > 0 and column < SPEC.out.columns:
        for index in tl.static_range(len(reductions)):
            first = (index * TILES_N + column // WIDTH).to(tl.int64) * SPEC.out.rows
            tl.store(out_ptrs[0] + first + rows, reductions[index], rows < end)


@triton.jit
def _add_row_bias(tiles: tl.tuple, columns: tl.tensor, row_values: tl.tuple, _: tl.constexpr) -> tl.tuple:
    return (tiles[0] + row_values[0].to(tl.float32),), ()


@dataclasses.dataclass(frozen=True)
class RowBias:
    """The epilogue that adds its one value for each row."""

    @property
    def function(self) -> Any:
        return _add_row_bias
