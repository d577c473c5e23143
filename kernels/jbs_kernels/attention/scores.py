"""Runs a compiled function on one tile: the score function, dropout, or a part of the mask.

A feature that is off compiles to nothing.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords, matrix_of
from jbs_kernels.common.access import find_slot, in_bounds, offsets, panel_index


@triton.jit
def evaluate(FUNCTION: tl.constexpr, arrays: tl.tuple, coords: TileCoords) -> tl.tensor:
    """The boolean result of a `specs.Function` that does not use `q . k`. It broadcasts to the tile."""
    return run(FUNCTION, read_arrays(FUNCTION, arrays, coords), coords, coords.rows)[0]


@triton.jit
def read_arrays(FUNCTION: tl.constexpr, arrays: tl.tuple, coords: TileCoords) -> tl.tuple:
    """What `run` needs of each array. A kernel may call this early, to hide the latency."""
    values: tl.tuple = ()
    for index in tl.static_range(len(arrays)):
        values = values + (_read(arrays[index], FUNCTION.arrays[index], coords),)
    return values


@triton.jit
def run(FUNCTION: tl.constexpr, values: tl.tuple, coords: TileCoords, products: tl.tensor) -> tl.tuple:
    distances = coords.distances[0] + coords.distances[1]
    return FUNCTION.compiled(products, coords.rows, coords.columns, distances, values)


@triton.jit
def _read(array: tl.tensor, X: tl.constexpr, coords: TileCoords) -> tl.tensor:
    """A tile's part of a `specs.FunctionArray` or, for a table, a pointer to it."""
    batch_heads = coords.batch_heads if X.varies_in_group else coords.batch_head
    if X.kind == "entry":
        value = _entries(array, X.matrix, batch_heads, coords)
    else:
        value = matrix_of(array, X.batch_map, batch_heads, X.length)
        if X.kind == "head":
            value = tl.load(value)
        elif X.kind == "row":
            value = tl.load(value + coords.rows)
        elif X.kind == "column":
            value = tl.load(value + coords.columns)
        elif X.kind == "distance":
            value = tl.load(value + X.origin + coords.distances[0] + coords.distances[1])
    return value


@triton.jit
def _entries(array: tl.tensor, X: tl.constexpr, batch_heads: tl.tensor, coords: TileCoords) -> tl.tensor:
    """Loads a tile of a matrix, such as a bias. A sparse one is (blocks, CSR), and an absent block gives 0."""
    rows, columns = coords.rows, coords.columns
    exists = in_bounds(X, rows, columns)
    if X.sparse:
        data_ptr = array[0]
        slot = find_slot(array[1], X, coords.batch_head, coords.q_start, coords.kv_start)
        exists &= slot >= 0
        rows -= coords.q_start // X.block_rows * X.block_rows
        columns -= coords.kv_start // X.block_columns * X.block_columns
    else:
        data_ptr, slot = array, 0
    return tl.load(
        data_ptr + offsets(X, panel_index(X, batch_heads, slot), rows, 0 * rows) + columns, mask=exists, other=0
    )


@triton.jit
def score_function(products: tl.tensor, values: tl.tuple, coords: TileCoords, CALL: tl.constexpr) -> tl.tuple:
    """Turns a tile of `q . k` into the scores divided by `CALL.scale`. Any derivatives follow them."""
    if CALL.score is None:
        outputs: tl.tuple = (products,)
    else:
        outputs = run(CALL.score, values, coords, products)
        outputs = (tl.broadcast(outputs[0], products)[0],) + outputs[1:]
    return outputs


@triton.jit
def scaled(unscaled: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """Rounds the scores, so that the compiler cannot fuse this multiplication with the subtraction of `row_max`.

    It would do so in only some kernels, which would then disagree on the weight of a large score.
    """
    return tl.fma(unscaled, CALL.scale, 0.0)


@triton.jit
def apply_dropout(values: tl.tensor, inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """Zeroes the entries that dropout drops."""
    if CALL.dropout is not None:
        values = tl.where(evaluate(CALL.dropout, inputs.dropout, coords), values, 0.0)
    return values


@triton.jit
def zero_if_empty(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no key has a `row_max` of -inf, and subtracting that from its scores would give NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
