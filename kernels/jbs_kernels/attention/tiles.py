"""Tile coordinates, the loads, products and stores of tiles of tokens, and per-token values."""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.common.access import all_true, batch_index, widen
from jbs_kernels.common.tf32 import round_to_tf32, round_to_tf32_even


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
    """The `[n, width]` offsets of `[n, 1]` tokens and `[1, width]` dims, and which are in bounds."""
    first = widen(batch_index(batch_heads, X.batch_map), X) * X.length * X.heads + batch_index(batch_heads, X.head_map)
    exists = all_true(tokens, dims)
    if X.partial_tile:
        exists &= tokens < X.length
    if X.head_dim < X.padded_dim:
        exists &= dims < X.head_dim
    return (first + widen(tokens, X) * X.heads) * X.head_dim + dims, exists


@triton.jit
def chunk_dims(X: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return X.starts[CHUNK] + tl.arange(0, X.widths[CHUNK])[None, :]


@triton.jit
def load_tokens(
    source: tl.tensor, X: tl.constexpr, batch_head: tl.tensor, start: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """Loads the chunks of one head of `N` tokens from `start`, with zeros beyond the array's edges."""
    if X.tma == N:
        batch, head = batch_index(batch_head, X.batch_map), batch_index(batch_head, X.head_map)
        chunks: tl.tuple = ()
        for chunk in tl.static_range(len(X.widths)):
            tile = source[1][chunk].load([batch, head, start, X.starts[chunk]])
            chunks = chunks + (tile.reshape(N, X.widths[chunk]),)
    else:
        chunks = gather_tokens(source[0] if X.tma else source, X, batch_head, start + tl.arange(0, N)[:, None])
    return chunks


@triton.jit
def gather_tokens(source_ptr: tl.tensor, X: tl.constexpr, batch_heads: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Loads `[n, 1]` tokens through pointers, without TMA, so each row may have a head of its own."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(len(X.widths)):
        offsets, exists = tile_offsets(X, batch_heads, tokens, chunk_dims(X, chunk))
        tile = tl.load(source_ptr + offsets, mask=exists, other=0.0)
        chunks = chunks + (round_to_tf32_even(tile) if X.tf32 else tile,)
    return chunks


@triton.jit
def store_chunk(
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CHUNK: tl.constexpr,
    batch_heads: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
) -> None:
    offsets, exists = tile_offsets(X, batch_heads, tokens, chunk_dims(X, CHUNK))
    tl.store(out_ptr + offsets, values.to(out_ptr.dtype.element_ty), mask=exists)


@triton.jit
def zero_chunks(N: tl.constexpr, X: tl.constexpr) -> tl.tuple:
    """A float32 accumulator for `N` tokens like those of `X`."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(len(X.widths)):
        if X.in_pairs:
            chunks = chunks + (tl.zeros((N, X.widths[chunk] // 2), tl.float32),) * 2
        else:
            chunks = chunks + (tl.zeros((N, X.widths[chunk]), tl.float32),)
    return chunks


@triton.jit
def dot_tokens(a: tl.tuple, b: tl.tuple, CALL: tl.constexpr) -> tl.tensor:
    """`a @ b.T` for two tiles of tokens."""
    products = tl.dot(a[0], b[0].T, input_precision=CALL.precision)
    for chunk in tl.static_range(1, len(a)):
        products = tl.dot(a[chunk], b[chunk].T, products, input_precision=CALL.precision)
    return products


@triton.jit
def accumulate(
    acc: tl.tuple, weights: tl.tensor, tokens: tl.tuple, is_seen: tl.tensor, CALL: tl.constexpr, SAFE: tl.constexpr
) -> tl.tuple:
    """`acc + weights @ tokens`. With `SAFE`, a token with NaN or an infinity reaches only the rows that see it.

    That token becomes zeros, and its weight becomes NaN in those rows. It is zeroed by clearing its bits, because
    Triton cannot compile every `where` that feeds a `tl.dot`.
    """
    DTYPE: tl.constexpr = tokens[0].dtype
    BITS: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    if SAFE:
        is_finite = tl.full((tokens[0].shape[0],), 1, tl.int32)
        for chunk in tl.static_range(len(tokens)):
            is_finite &= tl.min((tl.abs(tokens[chunk].to(tl.float32)) < float("inf")).to(tl.int32), 1)
        weights = tl.where(is_seen & (is_finite[None, :] == 0), float("nan"), weights)
    weights = round_to_tf32(weights, CALL.precision).to(DTYPE)
    sums: tl.tuple = ()
    for chunk in tl.static_range(len(tokens)):
        tile = tokens[chunk]
        if SAFE:
            tile = (tile.to(BITS, bitcast=True) & (-is_finite).to(BITS)[:, None]).to(DTYPE, bitcast=True)
        sums = sums + (tl.dot(weights, tile, acc[chunk], input_precision=CALL.precision),)
    return sums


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
