"""Tiles of tokens on Hopper, as tuples of chunks: their loads, WGMMAs and stores.

A tile's `place` is (batch-head index, first token, part). Heads over 256 have two parts with the same chunks, and a
part of 1 swaps them. That changes no product of two tiles, and lets a consumer always sum the first part that it has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.tiles import tile_offsets
from jbs_kernels.common.access import batch_index
from jbs_kernels.hopper import wgmma
from jbs_kernels.hopper.ptx import request_rewrite
from jbs_kernels.hopper.wgmma import WGMMA_M


@gluon.jit
def new_chunks(COUNT: gl.constexpr, descriptors: gl.tuple) -> gl.tuple:
    """Allocates shared memory for `COUNT` tiles."""
    return [wgmma.new_tiles(COUNT, descriptor) for descriptor in descriptors]


@gluon.jit
def new_gathered_chunks(COUNT: gl.constexpr, ROWS: gl.constexpr, X: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    """The same for tiles of `X` that are gathered in pieces, so that no TMA descriptor has their shape."""
    chunks: gl.tuple = ()
    for chunk in gl.static_range(len(X.widths)):
        chunks = chunks + (
            gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, X.widths[chunk]], gl.NVMMASharedLayout(128, 16)),
        )
    return chunks


@gluon.jit
def slot_of(chunks: gl.tuple, slot: gl.tensor) -> gl.tuple:
    """One of the tiles that `new_chunks` allocated."""
    return [chunk.index(slot) for chunk in chunks]


@gluon.constexpr_function
def chunk_bytes(descriptors: gl.tuple) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors)


@gluon.jit
def _first_column(X: gl.constexpr, CHUNK: gl.constexpr, part: gl.tensor) -> gl.tensor:
    HALF: gl.constexpr = X.padded_dim // 2
    return X.starts[CHUNK] + part * (HALF if X.starts[CHUNK] < HALF else -HALF)


@gluon.jit
def tma_coords(X: gl.constexpr, place: gl.tuple, CHUNK: gl.constexpr) -> gl.tuple:
    """The (batch, head, token, dim) at which a chunk starts in the TMA descriptor of `X`."""
    batch_head, start, part = place
    return (
        batch_index(batch_head, X.batch_map),
        batch_index(batch_head, X.head_map),
        start,
        _first_column(X, CHUNK, part),
    )


@gluon.jit
def load_chunks(
    descriptors: gl.tuple,
    X: gl.constexpr,
    place: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.tuple,
    FIRST: gl.constexpr = 0,
) -> None:
    """Starts the TMA loads of the chunks from number `FIRST` on."""
    for chunk in gl.static_range(len(descriptors)):
        tma.async_load(descriptors[chunk], tma_coords(X, place, FIRST + chunk), barrier, tile[chunk])


@gluon.jit
def tokens_of(start: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _pointers(
    array_ptr: gl.tensor, X: gl.constexpr, place: gl.tuple, CHUNK: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Pointers to a chunk's entries, and which are in bounds. The columns are added last, so they take no registers."""
    tokens = tokens_of(place[1], LAYOUT)
    first, dims = _first_column(X, CHUNK, place[2]), gl.arange(0, X.widths[CHUNK], gl.SliceLayout(0, LAYOUT))[None, :]
    offsets, exists = tile_offsets(X, place[0], tokens, first + 0 * tokens)
    if X.head_dim < X.padded_dim:
        exists &= first + dims < X.head_dim
    return array_ptr + offsets + dims, exists


@gluon.jit
def hold_chunks(
    tile: gl.tuple, source_ptr: gl.tensor, X: gl.constexpr, place: gl.tuple, CONFIG: gl.constexpr
) -> gl.tuple:
    """Loads the chunks of a resident tile that stay in registers."""
    LAYOUT: gl.constexpr = wgmma.operand_layout(CONFIG.block_n)
    held: gl.tuple = ()
    for chunk in gl.static_range(min(CONFIG.held_chunks, len(X.widths))):
        if CONFIG.loads_directly:
            pointers, exists = _pointers(source_ptr, X, place, chunk, LAYOUT)
            held = held + (gl.load(pointers, mask=exists, other=0.0),)
        else:
            held = held + (tile[chunk].load(LAYOUT),)
    return held


@gluon.jit
def with_held(held: gl.tuple, tile: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """All the chunks of a resident tile, as WGMMA operands."""
    return held + (tile if CONFIG.loads_directly else tile[len(held) :])


@gluon.jit
def zero_sums(tile: gl.tuple) -> gl.tuple:
    """Accumulators for `weights @ tile`."""
    return [wgmma.new_accumulator(chunk.shape[len(chunk.shape) - 1]) for chunk in tile]


@gluon.jit
def _skip_padding(SIDE: gl.constexpr, X: gl.constexpr, CHUNK: gl.constexpr) -> None:
    """Has the next WGMMA leave out the zeros that follow a head's last 16 columns."""
    USED: gl.constexpr = (X.head_dim - X.starts[CHUNK] + 15) // 16 * 16
    if X.parts == 1 and X.widths[CHUNK] > USED:
        request_rewrite(SIDE, USED)


@gluon.jit
def issue_products(a: gl.tuple, b: gl.tuple, X: gl.constexpr) -> gl.tensor:
    """Issues `a @ b.T` into a new accumulator, as an asynchronous WGMMA for each chunk. `X` describes `b`."""
    acc = wgmma.new_accumulator(b[0].shape[0])
    for chunk in gl.static_range(len(b)):
        _skip_padding("depth", X, chunk)
        acc = warpgroup_mma(a[chunk], b[chunk].permute((1, 0)), acc, use_acc=chunk > 0, is_async=True)
    return acc


@gluon.jit
def issue_accumulate(acc: gl.tuple, weights: gl.tensor, tile: gl.tuple, X: gl.constexpr) -> gl.tuple:
    """Issues `acc + weights @ tile`, as an asynchronous WGMMA for each chunk. `X` describes `tile`."""
    sums: gl.tuple = ()
    for chunk in gl.static_range(len(acc)):
        operand = wgmma.as_operand(weights, tile[chunk])
        _skip_padding("columns", X, chunk)
        sums = sums + (warpgroup_mma(operand, tile[chunk], acc[chunk], is_async=True),)
    return sums


@gluon.jit
def wait_for(sums: gl.tuple) -> gl.tuple:
    """Waits for all WGMMAs, and returns their results."""
    results = warpgroup_mma_wait(0, sums)
    return (results,) if len(sums) == 1 else results


@gluon.constexpr_function
def _sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout after one exchange between lanes, in which a row's four threads fill a 32-byte sector."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def store_chunks(
    values: gl.tuple,
    result: gl.tuple,
    staging: gl.tuple,
    X: gl.constexpr,
    place: gl.tuple,
    CONFIG: gl.constexpr,
    end: gl.tensor = None,
) -> None:
    """Stores a tile's first chunks. With `stores_directly`, `result` is a pointer, and the tokens may `end` early.

    Otherwise it is a TMA descriptor as wide as the first chunk, and `staging` has such a tile for each chunk, which
    is in use until `tma.store_wait`. A narrower chunk ends the head, so TMA drops the columns past it.
    """
    if CONFIG.stores_directly:
        for chunk in gl.static_range(len(values)):
            rounded = gl.convert_layout(values[chunk].to(result.dtype.element_ty), _sector_layout(X.widths[chunk]))
            pointers, exists = _pointers(result, X, place, chunk, rounded.type.layout)
            if end is not None:
                exists &= tokens_of(place[1], rounded.type.layout) < end
            gl.store(pointers, rounded, mask=exists)
    else:
        for chunk in gl.static_range(len(values)):
            staging[chunk].slice(0, X.widths[chunk], 1).store(values[chunk].to(result.dtype))
        fence_async_shared()
        for chunk in gl.static_range(len(values)):
            tma.async_store(result, tma_coords(X, place, chunk), staging[chunk])
