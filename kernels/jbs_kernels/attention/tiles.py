"""Tile coordinates, and the loads and stores of tiles of tokens and of per-token values."""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.common.access import all_true, batch_index, widen
from jbs_kernels.common.tf32 import round_to_tf32_even


class TileCoords(NamedTuple):
    """Where a tile of scores lies. `rows` are queries and `columns` are keys, also when a tile is `kv_major`."""

    batch_head: tl.tensor
    batch_heads: tl.tensor  # each row's batch-head index with `pack_gqa`, and otherwise `batch_head`
    q_start: tl.tensor
    kv_start: tl.tensor
    rows: tl.tensor  # [block_m, 1], or [1, block_n] if kv_major
    columns: tl.tensor  # [1, block_n], or [block_m, 1] if kv_major
    distances: tl.tuple  # two terms whose sum is `rows - columns`


@triton.jit
def tile_coords(
    batch_head: tl.tensor,
    m_start: tl.tensor,
    n_start: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    SUBTILES: tl.constexpr = 1,
) -> TileCoords:
    """The tile whose resident tokens start at `m_start`, and whose streamed tokens start at `n_start`.

    It covers `block_n // SUBTILES` streamed tokens. With `pack_gqa`, neighbouring rows hold the same query for
    consecutive heads, starting at `batch_head`. Rows beyond the GQA group get a query index that is out of bounds.
    """
    m_offsets = tl.arange(0, CONFIG.block_m)[:, None]
    n_tokens = n_start + tl.arange(0, CONFIG.block_n // SUBTILES)[None, :]
    batch_heads, m_tokens = batch_head, m_start + m_offsets
    if CONFIG.pack_gqa > 1:
        is_head = batch_head % CALL.group + m_offsets % CONFIG.pack_gqa < CALL.group
        batch_heads = tl.where(is_head, batch_head + m_offsets % CONFIG.pack_gqa, batch_head)
        m_tokens = tl.where(is_head, m_offsets // CONFIG.pack_gqa, CALL.q.length)
    if CALL.schedule.kv_major:
        coords = TileCoords(batch_head, batch_heads, n_start, m_start, n_tokens, m_tokens, (n_tokens, -m_tokens))
    else:
        coords = TileCoords(batch_head, batch_heads, m_start, n_start, m_tokens, n_tokens, (m_tokens, -n_tokens))
    return coords


@triton.jit
def tile_offsets(X: tl.constexpr, batch_heads: tl.tensor, tokens: tl.tensor, dims: tl.tensor) -> tl.tuple:
    """The `[n, padded_dim]` offsets of `[n, 1]` tokens and `[1, padded_dim]` dims, and which are in bounds."""
    first = widen(batch_index(batch_heads, X.batch_map), X) * X.length * X.heads + batch_index(batch_heads, X.head_map)
    exists = all_true(tokens, dims)
    if X.partial_tile:
        exists &= tokens < X.length
    if X.head_dim < X.padded_dim:
        exists &= dims < X.head_dim
    return (first + widen(tokens, X) * X.heads) * X.head_dim + dims, exists


@triton.jit
def load_tokens(
    source: tl.tensor, X: tl.constexpr, batch_head: tl.tensor, start: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Loads `[N, padded_dim]`: one head of the tokens from `start`, with zeros beyond the array's edges."""
    if X.tma == N:
        tma_coords = [batch_index(batch_head, X.batch_map), batch_index(batch_head, X.head_map), start, 0]
        tile = source[1].load(tma_coords).reshape(N, X.padded_dim)
    else:
        tile = gather_tokens(source[0] if X.tma else source, X, batch_head, start + tl.arange(0, N)[:, None])
    return tile


@triton.jit
def gather_tokens(source_ptr: tl.tensor, X: tl.constexpr, batch_heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Loads `[n, 1]` tokens through pointers, without TMA, so each row may have a head of its own."""
    offsets, exists = tile_offsets(X, batch_heads, tokens, tl.arange(0, X.padded_dim)[None, :])
    tile = tl.load(source_ptr + offsets, mask=exists, other=0.0)
    if X.tf32:
        tile = round_to_tf32_even(tile)
    return tile


@triton.jit
def store_tokens(
    out_ptr: tl.tensor, X: tl.constexpr, batch_heads: tl.tensor, tokens: tl.tensor, values: tl.tensor
) -> None:
    offsets, exists = tile_offsets(X, batch_heads, tokens, tl.arange(0, X.padded_dim)[None, :])
    tl.store(out_ptr + offsets, values.to(out_ptr.dtype.element_ty), mask=exists)


@triton.jit
def matrix_of(array_ptr: tl.tensor, MAP: tl.constexpr, batch_heads: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A pointer to a batch-head's matrix, in an array whose matrices have `SIZE` entries each."""
    return array_ptr + batch_index(batch_heads, MAP).to(tl.int64) * SIZE


@triton.jit
def per_token(values_ptr: tl.tensor, X: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """Loads one value for each of `tokens`, and 0 for those past the end of `X`."""
    if X.partial_tile:
        values = tl.load(values_ptr + tokens, mask=tokens < X.length, other=0)
    else:
        values = tl.load(values_ptr + tokens)
    return values


@triton.jit
def store_per_query(
    out_ptr: tl.tensor, batch_heads: tl.tensor, rows: tl.tensor, values: tl.tensor, CALL: tl.constexpr
) -> None:
    tl.store(out_ptr + batch_heads.to(tl.int64) * CALL.q.length + rows, values, mask=rows < CALL.q.length)
