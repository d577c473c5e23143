"""Loads and stores rows of q, the output or their gradients, where each row has its own token and query head."""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import gather_tokens, matrix_of, tile_offsets


class Rows(NamedTuple):
    """To load or store whole rows, `heads` and `tokens` are `[rows, 1]`."""

    batch_head: tl.tensor  # of the group's first query head
    heads: tl.tensor  # within the group
    tokens: tl.tensor  # A row that does not exist has the number of queries here.


@triton.jit
def rows_of(selection: tl.tensor, heads: tl.tensor, CALL: tl.constexpr) -> Rows:
    """The rows of one selection's `[rows, 1]` heads, which may reach past the group."""
    tokens = tl.where(heads < CALL.group, selection % CALL.q.length, CALL.q.length)
    return Rows(selection // CALL.q.length * CALL.group, heads, tokens)


@triton.jit
def row_pointers(array_ptr: tl.tensor, X: tl.constexpr, rows: Rows, dims: tl.tensor) -> tl.tuple:
    """Points to `[1, width]` dims of the rows, and says which are in bounds."""
    offsets, exists = tile_offsets(X, rows.batch_head, rows.tokens, dims)
    return array_ptr + rows.heads * X.head_dim + offsets, exists & (dims < X.head_dim)


@triton.jit
def selected_statistics_kernel(
    statistics: tl.tuple,
    packed_ptr: tl.tensor,
    MAPS: tl.constexpr,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Packs (lse, delta, residue) into `[selections, group, 3]`, so that a gathered row finds its three together."""
    index = tl.program_id(0).to(tl.int64) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    rows = rows_of((index // CALL.group).to(tl.int32), (index % CALL.group).to(tl.int32), CALL)
    exists = rows.batch_head < CALL.num_batch_heads
    for part in tl.static_range(3):
        values_ptr = matrix_of(statistics[part], MAPS[part], rows.batch_head + rows.heads, CALL.q.length)
        tl.store(packed_ptr + index * 3 + part, tl.load(values_ptr + rows.tokens, exists), exists)


@triton.jit
def load_statistics(statistics_ptr: tl.tensor, rows: Rows, CALL: tl.constexpr) -> tl.tuple:
    """Each row's (lse, delta, residue), once they are packed."""
    first = statistics_ptr + rows.batch_head.to(tl.int64) * (CALL.q.length * 3)
    pointers, exists = first + (rows.tokens.to(tl.int64) * CALL.group + rows.heads) * 3, rows.tokens < CALL.q.length
    return tl.load(pointers, exists, 0.0), tl.load(pointers + 1, exists, 0.0), tl.load(pointers + 2, exists, 0.0)


@triton.jit
def load_rows(array_ptr: tl.tensor, X: tl.constexpr, rows: Rows) -> tl.tuple:
    return gather_tokens(array_ptr + rows.heads * X.head_dim, X, rows.batch_head, rows.tokens)


@triton.jit
def store_rows(array_ptr: tl.tensor, X: tl.constexpr, rows: Rows, dims: tl.tensor, values: tl.tensor) -> None:
    pointers, exists = row_pointers(array_ptr, X, rows, dims)
    tl.store(pointers, values.to(array_ptr.dtype.element_ty), exists)


@triton.jit
def traced_scale(inputs: Inputs, batch_head: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """The factor of a group's scores beside `Call.scale`. The kernels leave it out of dQ, and put it into dK."""
    return 1.0 if MAP is None else tl.load(matrix_of(inputs.score[0], MAP, batch_head, 1))
