"""Whether Hopper's kernels serve a product, and with which tiles."""

from jbs.backends.device import Device
from jbs.backends.gpu.describe import Batches, is_aligned
from jbs.backends.hopper.launch import WARPS
from jbs.backends.operand import Operand
from jbs_kernels.specs import Tiles


def choose(a: Operand, b: Operand, out: Operand, batches: Batches, device: Device) -> Tiles | None:
    """Tiles for `a @ b.T`, or None to use the portable kernels."""
    sparse = [x for x in (a, b, out) if x.is_sparse]
    if not device.is_hopper or len(sparse) > 1 or not all(x.data.dtype.itemsize == 2 and is_aligned(x) for x in (a, b, out)):
        return None
    (x,) = sparse
    if min(x.block) < 64 or x.shape[1] % x.block[1] or (x is out and x.shape[0] % x.block[0]):
        return None
    rows = min(x.block[0], 128)
    band = 2048 // rows if x is out else 2
    return Tiles(rows, 2**15 // rows, 64, WARPS, 4 if rows == 128 else 3, band=band, halves=x is out)
