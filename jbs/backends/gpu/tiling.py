"""The choice of tiles: pure functions of shapes and of the GPU."""

import numpy as np

from jbs.backends.device import Device
from jbs.backends.gpu.describe import Batches
from jbs.backends.operand import Operand
from jbs_kernels.specs import Tiles


def _cover(size: int, least: int, most: int) -> int:
    """The smallest power of two that covers `size`, kept between `least` and `most`."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def for_walk(a: Operand, b: Operand, out: Operand, method: str, device: Device) -> Tiles:
    rows = min(a.block[0], 64)
    columns = min(out.block[1] if out.is_sparse else b.block[0] if b.is_sparse else _cover(b.shape[0], 16, 128), 128)
    return Tiles(rows, columns, min(a.block[1], 32), 4, 5, swap=rows < columns, tma=device.is_hopper, band=4)


def for_sample(a: Operand, b: Operand, out: Operand, batches: Batches, method: str, device: Device) -> Tiles:
    rows = min(out.block[0], 64)
    return Tiles(rows, 128, 32, 4, 3, swap=rows < 64, tma=device.is_hopper)


def for_blocks(source: Operand, out: Operand) -> Tiles:
    rows, columns = min(out.block[0], 64), min(out.block[1], 64)
    return Tiles(rows, columns, 4096 // (rows * columns))


def for_dense(x: Operand) -> Tiles:
    return Tiles(16, _cover(x.shape[1], 16, 256))


def for_rows(out: Operand, inputs: int) -> Tiles:
    layout = out.pattern
    blocks = int(np.diff(layout.tables.row_starts).max()) if layout.is_static else -(-layout.capacity // layout.grid[0])
    columns = _cover(blocks * layout.block[1], layout.block[1], 4096)
    return Tiles(min(4096 // columns, layout.block[0]), columns)
