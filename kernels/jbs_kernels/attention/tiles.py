"""Where a tile of scores lies, and how tiles of tokens and per-token values are read and written."""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.common.access import all_true, batch_index, widen
from jbs_kernels.common.tf32 import round_to_tf32_even


class Place(NamedTuple):
    """A tile of scores. Rows are queries and columns are keys, whichever axis of the tile they run along."""

    number: tl.tensor
    numbers: tl.tensor  # each row's number if heads are packed, or else `number`
    top: tl.tensor
    left: tl.tensor
    rows: tl.tensor  # two axes, one of size 1
    columns: tl.tensor


@triton.jit
def place_at(
    number: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    PIECES: tl.constexpr = 1,
) -> Place:
    """The tile at position `other` of the line that starts at `own`, both in tokens, or one of its `PIECES`.

    With packed heads, neighbouring rows are one query under the heads that follow `number`.
    """
    down = tl.arange(0, CONFIG.block_m)[:, None]
    across = other + tl.arange(0, CONFIG.block_n // PIECES)[None, :]
    if CALL.schedule.flipped:
        place = Place(number, number, other, own, across, own + down)
    elif CONFIG.pack_gqa > 1:
        is_head = number % CALL.group + down % CONFIG.pack_gqa < CALL.group
        numbers = tl.where(is_head, number + down % CONFIG.pack_gqa, number)
        place = Place(number, numbers, own, other, tl.where(is_head, down // CONFIG.pack_gqa, CALL.q.length), across)
    else:
        place = Place(number, number, own, other, own + down, across)
    return place


@triton.jit
def tile_offsets(X: tl.constexpr, numbers: tl.tensor, tokens: tl.tensor, features: tl.tensor) -> tl.tuple:
    """Where `[n, 1]` tokens' `[1, padded size]` features lie, and which of them exist."""
    first = widen(batch_index(numbers, X.batch_map), X) * X.length * X.heads + batch_index(numbers, X.head_map)
    exists = all_true(tokens, features)
    if X.ragged:
        exists &= tokens < X.length
    if X.size < X.padded:
        exists &= features < X.size
    return (first + widen(tokens, X) * X.heads) * X.size + features, exists


@triton.jit
def load_tokens(source: tl.tensor, X: tl.constexpr, number: tl.tensor, start: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`[N, padded size]`: one head of the tokens from `start`, with zeros beyond the array's edges."""
    if X.tma == N:
        corner = [batch_index(number, X.batch_map), batch_index(number, X.head_map), start, 0]
        tile = source[1].load(corner).reshape(N, X.padded)
    else:
        tile = gather_tokens(source[0] if X.tma else source, X, number, start + tl.arange(0, N)[:, None])
    return tile


@triton.jit
def gather_tokens(source_ptr: tl.tensor, X: tl.constexpr, numbers: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    offsets, exists = tile_offsets(X, numbers, tokens, tl.arange(0, X.padded)[None, :])
    tile = tl.load(source_ptr + offsets, mask=exists, other=0.0)
    if X.tf32:
        tile = round_to_tf32_even(tile)
    return tile


@triton.jit
def store_tokens(out_ptr: tl.tensor, X: tl.constexpr, numbers: tl.tensor, tokens: tl.tensor, values: tl.tensor) -> None:
    offsets, exists = tile_offsets(X, numbers, tokens, tl.arange(0, X.padded)[None, :])
    tl.store(out_ptr + offsets, values.to(out_ptr.dtype.element_ty), mask=exists)


@triton.jit
def matrix_of(array_ptr: tl.tensor, MAP: tl.constexpr, numbers: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The start of a number's matrix, where each has `SIZE` entries."""
    return array_ptr + batch_index(numbers, MAP).to(tl.int64) * SIZE


@triton.jit
def per_token(values_ptr: tl.tensor, X: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """A value for each of some tokens of `X`, and 0 past the last."""
    if X.ragged:
        values = tl.load(values_ptr + tokens, mask=tokens < X.length, other=0)
    else:
        values = tl.load(values_ptr + tokens)
    return values


@triton.jit
def store_per_query(
    out_ptr: tl.tensor, numbers: tl.tensor, rows: tl.tensor, values: tl.tensor, CALL: tl.constexpr
) -> None:
    tl.store(out_ptr + numbers.to(tl.int64) * CALL.q.length + rows, values, mask=rows < CALL.q.length)
