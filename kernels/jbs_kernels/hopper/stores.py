"""The overlapped TMA stores of Hopper's GEMMs with a dense result.

Work tiles are short, so the stores must not leave the tensor cores idle. A warpgroup's finished tiles are cut into
subtiles of 64 rows and 128 bytes a row. Four of them fit in registers beside the next accumulator, and are stored one
at a time during the first MMAs of the next work tile. That is all of a 16-bit tile. Any others are stored at once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jbs_kernels.common.epilogue import EpilogueInputs
from jbs_kernels.hopper import ptx
from jbs_kernels.hopper.gemm import EPILOGUE_STAGES, WGMMA_N, subtiles_of, tma_coordinates
from jbs_kernels.hopper.wgmma import new_tiles, pack_accumulator, unpack

# The epilogue takes this many columns at a time, since its intermediate values must fit in registers too.
EPILOGUE_COLUMNS = gl.constexpr(WGMMA_N // 2)
_MOST_PENDING = gl.constexpr(4)


class Outputs(NamedTuple):
    """Everything that the epilogue reads or writes. Each tuple may be empty."""

    descriptors: gl.tuple  # one for each tile that the epilogue gives, all of one dtype
    staging: gl.tuple  # shared memory for the stores
    reductions: gl.tuple  # a pointer
    inputs: EpilogueInputs
    overflow: gl.tuple  # a pointer to a flag for each matrix


class Place(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    row: gl.tensor
    column: gl.tensor
    fill: gl.tensor  # if not negative, 32 bits (zeros or NaNs) to store in place of all the values


class Pending(NamedTuple):
    """What a warpgroup has yet to store."""

    subtiles: gl.tuple  # as 32-bit words, with the next subtile to store first
    num_stored: gl.tensor
    place: Place


@gluon.jit
def new_outputs(descriptors: gl.tuple, reductions: gl.tuple, inputs: EpilogueInputs, overflow: gl.tuple) -> Outputs:
    staging = [new_tiles(2 * EPILOGUE_STAGES, descriptor) for descriptor in descriptors[:1]]
    return Outputs(descriptors, staging, reductions, inputs, overflow)


@gluon.jit
def _words(tiles: gl.tuple, outputs: Outputs) -> gl.tuple:
    """The subtiles of all the tiles in order, rounded to the outputs' dtype."""
    words: gl.tuple = ()
    for index in gl.static_range(len(tiles)):
        subtiles = subtiles_of(tiles[index], outputs.staging[0].shape[2])
        if outputs.staging[0].dtype.is_fp32():
            words = words + [subtile.to(gl.uint32, bitcast=True) for subtile in subtiles]
        else:
            words = words + [pack_accumulator(subtile, outputs.staging[0].dtype) for subtile in subtiles]
    return words


@gluon.constexpr_function
def _count(staging: gl.tuple, outputs: int, sides: int) -> int:
    """The number of subtiles in all of a warpgroup's tiles."""
    return outputs and outputs * WGMMA_N.value // sides // staging[0].shape[2]


@gluon.jit
def nothing_pending(acc: gl.tensor, outputs: Outputs, SPEC: gl.constexpr) -> Pending:
    COUNT: gl.constexpr = _count(outputs.staging, len(outputs.descriptors), SPEC.sides)
    zero, words = gl.to_tensor(0), _words([acc for _ in outputs.staging], outputs)
    LENGTH: gl.constexpr = min(COUNT, _MOST_PENDING)
    return Pending(words[:LENGTH], zero + COUNT, Place(zero, zero, zero, zero))


@gluon.jit
def store_early(
    tiles: gl.tuple,
    PART: gl.constexpr,
    place: Place,
    outputs: Outputs,
    adds: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Stores those subtiles of one part of the columns that cannot wait, and returns the others."""
    words = _words(tiles, outputs)
    COUNT: gl.constexpr = _count(outputs.staging, len(outputs.descriptors), SPEC.sides)
    EARLY: gl.constexpr = min(max(COUNT - _MOST_PENDING - PART * len(words), 0), len(words))
    if EARLY > 0 and place.matrix >= 0:
        for index in gl.static_range(EARLY):
            _store(words[index], PART * len(words) + index, place, outputs, adds, WARPGROUP, SPEC)
    return words[EARLY:]


@gluon.jit
def deferred(subtiles: gl.tuple, place: Place, outputs: Outputs, SPEC: gl.constexpr) -> Pending:
    COUNT: gl.constexpr = _count(outputs.staging, len(outputs.descriptors), SPEC.sides)
    return Pending(subtiles, gl.to_tensor(COUNT - len(subtiles)), place)


@gluon.jit
def has_next(pending: Pending, outputs: Outputs, SPEC: gl.constexpr) -> gl.tensor:
    COUNT: gl.constexpr = _count(outputs.staging, len(outputs.descriptors), SPEC.sides)
    return pending.num_stored < COUNT if COUNT > 0 else gl.to_tensor(False)


@gluon.jit
def store_next(
    pending: Pending, outputs: Outputs, adds: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> Pending:
    """Starts the store of the next subtile, and returns what is then left to store."""
    subtiles, num_stored, place = pending
    if len(subtiles) > 0:
        _store(subtiles[0], num_stored, place, outputs, adds, WARPGROUP, SPEC)
        subtiles = subtiles[1:] + subtiles[len(subtiles) - 1 :]
    return Pending(subtiles, num_stored + 1, place)


@gluon.jit
def _store(
    words: gl.tensor,
    index: gl.tensor,
    place: Place,
    outputs: Outputs,
    adds: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    tile = outputs.staging[0].index(WARPGROUP * EPILOGUE_STAGES + index % EPILOGUE_STAGES)
    PER_TILE: gl.constexpr = EPILOGUE_COLUMNS // tile.shape[1]
    PER_PART: gl.constexpr = PER_TILE * len(outputs.descriptors)
    words = gl.where(place.fill < 0, words, place.fill.to(gl.uint32))
    values = words.to(gl.float32, bitcast=True) if tile.dtype.is_fp32() else unpack(words, tile.dtype)
    subtile = index if PER_PART == PER_TILE else index // PER_PART * PER_TILE + index % PER_TILE
    coords = tma_coordinates(SPEC.out, place.matrix, place.row, place.column + subtile * tile.shape[1])
    tma.store_wait(EPILOGUE_STAGES - 1)
    tile.store(values.permute(1, 0) if SPEC.out.transposed else values)
    fence_async_shared()
    if len(outputs.inputs.adds) > 0 and adds:
        tma.async_atomic_add(outputs.descriptors[0], coords, tile)
    else:
        for number in gl.static_range(len(outputs.descriptors)):
            if len(outputs.descriptors) == 1 or index % PER_PART // PER_TILE == number:
                ptx.keep_apart(number)
                ptx.request_rewrite("evict_first")  # L2 is needed for the operands.
                tma.async_store(outputs.descriptors[number], coords, tile)
                ptx.keep_apart(number)
