"""Device functions that find a program's bags, or pieces of bags, in a request, and load their indices.

Each program handles `TILE.block_m` bags of one feature. Long bags are cut into pieces, as `common/pieces.py` describes.
Those take a launch of their own, in which the rows of a tile share one piece.

These tuples are indexed by position:

- `request` is (0 indices, 1 offsets, 2 weights), where the weights are optional. The offsets never decrease and lie
  within the indices. The indices themselves may hold any value.
- `meta` is the feature's `specs.Metadata`: (0 first work index, 1 tile shape, 2 table slot, 3 height, 4 width, 5 first
  bag, 6 number of bags, 7 output start, 8 output stride).
- `work` is (0 the tile of bags within its feature), or for a piece, (0 its bag, 1 its first position, 2 its end).
- `partials` is (0 the sum, 1 the count of valid indices) of each piece, or empty if no bag can be long.
- `spans` locates each bag in the request: (0 pointer to its indices, 1 length, 2 start, 3 pointer to its weights),
  where the last is present only if there are weights.
- An `entry` is one index of each bag: (0 row, 1 whether the table has that row, 2 weight).
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, clamp
from jbs_kernels.common.pieces import cut, piece_range
from jbs_kernels.embedding.tables import (
    METADATA_FIELDS,
    feature_metadata,
    last_at_most,
    load_metadata,
)

PIECES_PER_PROGRAM = tl.constexpr(32)


@triton.jit
def work_item(meta_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Returns this program's batch index, its work index within its feature, and that feature's metadata."""
    work_index = tl.program_id(0) % SPEC.work_items
    meta = feature_metadata(meta_ptr, work_index, SPEC)
    return tl.program_id(0) // SPEC.work_items, work_index - meta[0], meta


@triton.jit
def piece_owners(request: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The long bag in which each of this program's pieces begins, or -1. Most pieces have none, so it takes many."""
    pieces = tl.program_id(0) + tl.arange(0, PIECES_PER_PROGRAM) * tl.num_programs(0)
    batch = tl.minimum(pieces // SPEC.pieces, SPEC.batch_count - 1)
    offsets_ptr = request[1] + batch_index(batch, SPEC.offset_map).to(tl.int64) * (SPEC.bags + 1)
    is_real = pieces < SPEC.batch_count * SPEC.pieces
    bags = last_at_most(offsets_ptr, tl.where(is_real, pieces % SPEC.pieces * SPEC.piece, 0), SPEC.bags, 1)
    return tl.where(is_real & (tl.load(offsets_ptr + bags + 1) - tl.load(offsets_ptr + bags) > SPEC.piece), bags, -1)


@triton.jit
def next_piece(owners: tl.tensor, request: tl.tuple, meta_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Takes one piece out of `owners`. Returns those left, and its number, batch index, `work` and `meta`."""
    turns = tl.arange(0, PIECES_PER_PROGRAM)
    bag = tl.max(owners)
    turn = tl.max(tl.where(owners == bag, turns, 0))
    piece = tl.program_id(0) + turn * tl.num_programs(0)
    batch = piece // SPEC.pieces
    meta = load_metadata(meta_ptr, last_at_most(meta_ptr + 5, bag, SPEC.features, METADATA_FIELDS))
    own = clamp(bag - meta[5], meta[6] - 1)
    start, end = bag_range(request, batch, own, meta, SPEC)
    # A feature with no columns has no metadata, and its pieces are left empty.
    first, last = piece_range(piece % SPEC.pieces, start, tl.where(own == bag - meta[5], end, start), SPEC.piece)
    return tl.where(turns == turn, -1, owners), piece, batch, (own, first, last), meta


@triton.jit
def bag_range(request: tl.tuple, batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The positions at which some bags of a feature begin and end."""
    offsets_ptr = request[1] + batch_index(batch, SPEC.offset_map).to(tl.int64) * (SPEC.bags + 1) + meta[5] + bags
    return tl.load(offsets_ptr, mask=bags < meta[6], other=0), tl.load(offsets_ptr + 1, mask=bags < meta[6], other=0)


@triton.jit
def tile_spans(
    request: tl.tuple,
    batch: tl.tensor,
    work: tl.tuple,
    rows: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The `spans` of some rows of a tile, a bound on their lengths, and the length of the longest bag.

    A row has the head of a bag, or its share of a piece.
    """
    if len(work) == 1:
        start, end = bag_range(request, batch, work[0] * TILE.block_m + rows, meta, SPEC)
        longest = tl.max(end - start)
        length, max_length = end - start, longest
        if SPEC.pieces > 0:
            length, max_length = cut(start, end, SPEC.piece)[0] - start, tl.minimum(longest, SPEC.piece)
    else:
        longest = work[2] - work[1]
        max_length = tl.cdiv(longest, TILE.block_m)
        start = work[1] + rows * max_length
        length = tl.minimum(work[2] - start, max_length)
    spans = (request[0] + batch_index(batch, SPEC.index_map).to(tl.int64) * SPEC.indices + start, length, start)
    if len(request) == 3:
        spans = spans + (request[2] + batch_index(batch, SPEC.weight_map).to(tl.int64) * SPEC.indices + start,)  # type: ignore
    return spans, max_length, longest


@triton.jit
def load_entries(spans: tl.tuple, first: tl.tensor, height: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    """Loads the entries at `UNROLL` consecutive positions of each bag, starting at `first`."""
    entries: tl.tuple = ()
    for step in tl.static_range(UNROLL):
        row = tl.load(spans[0] + first + step, mask=first + step < spans[1], other=-1).to(tl.uint32)
        is_valid = row < height.to(tl.uint32)
        entries = entries + ((row.to(tl.int64), is_valid, load_weight(spans, first + step, is_valid)),)
    return entries


@triton.jit
def load_weight(spans: tl.tuple, position: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    if len(spans) == 4:
        weight = tl.load(spans[3] + position, mask=is_valid, other=0.0).to(tl.float32)
    else:
        weight = tl.full(is_valid.shape, 1.0, tl.float32)
    return weight


@triton.jit
def result_offsets(batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The offset, in elements, at which each bag's pooled row begins."""
    return (batch.to(tl.int64) * SPEC.units + meta[7] + bags.to(tl.int64) * meta[8]) * SPEC.unit
