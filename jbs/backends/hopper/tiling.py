"""Whether Hopper's kernels serve a product, and with which tiles.

The tiles were measured. The least sizes are estimates of where a second launch and a longer set-up pay.
"""

import dataclasses
import math

from jbs.backends.device import Device
from jbs.backends.gpu.describe import Batches, is_aligned
from jbs.backends.hopper.launch import WARPS
from jbs.backends.operand import Operand
from jbs.layout import grid_of
from jbs_kernels.hopper.products import REACH
from jbs_kernels.specs import Tiles

# A sparse operand up to this size stays in L2 while the dense one streams past.
_CACHED_BYTES = 2**24
_TALL = Tiles(128, 256, 64, WARPS, stages=4)
_WIDE = Tiles(64, 512, 64, WARPS, stages=3)


def choose(a: Operand, b: Operand, out: Operand, batches: Batches, device: Device) -> Tiles | None:
    """Tiles for `a @ b.T`, or None to use the portable kernels."""
    if not device.is_hopper or b.is_sparse or a.is_sparse == out.is_sparse:
        return None
    block = a.block if a.is_sparse else out.block
    if min(block) < 64 or not all(x.data.dtype.itemsize == 2 and is_aligned(x) for x in (a, b, out)):
        return None
    return _for_walk(a, out, batches, device) if a.is_sparse else _for_sample(b, out, batches, device)


def _for_walk(a: Operand, out: Operand, batches: Batches, device: Device) -> Tiles | None:
    strips, across = grid_of(out.shape, (_TALL.rows // 2, _TALL.columns))
    # A pair wastes a program on an odd column of tiles. Blocks of 64 gain too little without one.
    cluster = 2 if across % 2 == 0 or across > 16 or a.block[0] == 64 else 1
    is_filled = -out.shape[1] % (_TALL.columns * cluster) <= out.shape[1] // 8
    is_busy = batches.matrices * strips * across >= 8 * device.multiprocessors
    # TMA would bring in the padding of a block, which must not join the sum.
    if not (is_filled and is_busy) or a.shape[1] % a.block[1]:
        return None
    is_cached = 2 * math.prod(a.data.shape[-3:]) <= _CACHED_BYTES
    return dataclasses.replace(_TALL, band=(2 if is_cached else 4) // cluster, cluster=cluster)


def _for_sample(b: Operand, out: Operand, batches: Batches, device: Device) -> Tiles | None:
    tiles = _WIDE if out.block[0] == 64 else _TALL
    area = out.pattern.capacity * math.prod(out.block)
    is_filled = 2 * area >= out.shape[0] * tiles.columns
    is_busy = batches.matrices * area >= 4 * device.multiprocessors * tiles.rows * tiles.columns
    # A long sum hides a portable program's start, and it gathers small or transposed blocks no slower than TMA.
    is_slower = batches.summed * b.shape[1] > 2048 and (tiles.rows == 64 or b.transposed)
    if not (is_filled and is_busy) or is_slower or out.shape[0] % out.block[0] or out.shape[1] % out.block[1]:
        return None
    return dataclasses.replace(tiles, band=32, halves=True)


def for_ragged_product(x: Operand, w: Operand, out: Operand, device: Device) -> Tiles | None:
    """Groups of a few rows only stream their matrices, which the portable kernel's lower tiles do as well."""
    is_tall = x.shape[0] >= 32 * w.data.shape[-3]
    return _for_groups((x, w, out), out, device, band=8) if is_tall and _is_in_reach(out) else None


def for_ragged_sums(x: Operand, y: Operand, out: Operand, device: Device) -> Tiles | None:
    return _for_groups((x, y, out), out, device, band=4) if _is_in_reach(x) and _is_in_reach(y) else None


def _is_in_reach(x: Operand) -> bool:
    return math.prod(x.data.shape[:-1]) < REACH.value - _TALL.rows


def _for_groups(operands: tuple[Operand, ...], out: Operand, device: Device, band: int) -> Tiles | None:
    if not device.is_hopper or not all(x.data.dtype.itemsize == 2 and is_aligned(x) for x in operands):
        return None
    across = -(-out.shape[1] // _TALL.columns)
    cluster = 2 if across % 2 == 0 or across > 16 else 1
    is_filled = -out.shape[1] % (_TALL.columns * cluster) <= out.shape[1] // 4
    is_busy = math.prod(out.data.shape) >= 2 * device.multiprocessors * _TALL.rows * _TALL.columns
    return dataclasses.replace(_TALL, band=band, cluster=cluster) if is_filled and is_busy else None
