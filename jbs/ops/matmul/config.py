"""Tile selection for SpMM, SDDMM and SpGEMM, and the conditions under which they use Hopper's kernels.

The tile sizes for 16-bit dtypes on Hopper were measured. The minimum problem sizes for Hopper's kernels are estimates
of where they repay a second launch and a longer prologue.
"""

import dataclasses
import math

from jbs.base.checks import Pair
from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.launch.config import CACHE_LINE, power_of_2
from jbs.launch.describe import Batches, is_aligned
from jbs.ops.common.gemm_config import (
    GemmConfig,
    hopper_cluster_size,
    hopper_operand_refusal,
    hopper_size_refusal,
    hopper_width_refusal,
    largest_tile,
)
from jbs.sparse.layout import grid_of

# How many bytes of one operand stay in L2 while the other streams past.
_HOPPER_CACHED_BYTES = 2**25

# A sparse operand up to this size stays in L2 while the dense one streams past.
_CACHED_SPARSE_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class MatmulConfig(GemmConfig):
    num_splits: int = 1  # SDDMM's split-K: how many programs share one tile's reduction
    half_width: bool = False  # whether SDDMM computes a tile that is at most half full at half the width
    pairs_blocks: bool = False  # whether a program computes two blocks of an SpGEMM, in `spgemm_kernel`


def _allows_wide_tile(a: Operand, b: Operand, block: Pair, device: Device) -> bool:
    """Whether a 64 x 512 tile is possible. It reads a tenth less from L2 than two tiles of half its width.

    Such a tile has an SM to itself, so nothing hides its prologue and epilogue. It therefore needs a long K, which the
    callers check, and aligned rows, without which Triton does not pipeline the loads.
    """
    return device.is_hopper and a.data.dtype.itemsize == 2 and block == (64, 64) and is_aligned(a) and is_aligned(b)


def for_spmm(a: Operand, b: Operand, out: Operand, batches: Batches, method: str, device: Device) -> MatmulConfig:
    """The config for `a @ b.T` with a sparse `a`."""
    block_m, block_n = largest_tile(a.block[0], a, method, device)
    if out.is_sparse or b.is_sparse:
        block_n = min(block_n, 128, out.block[1] if out.is_sparse else b.block[0])
        config = MatmulConfig.portable(block_m, block_n, a.block[1], a, method, device)
        return _for_spgemm(config, a, b, out, batches, device) if b.is_sparse else config

    def programs(width: int) -> int:
        return batches.matrices * math.prod(grid_of(out.shape, (block_m, width)))

    stored_k = a.slots_per_row * a.block[1]
    is_well_filled = -out.shape[1] % 512 <= out.shape[1] // 16 and programs(512) >= 4 * device.multiprocessors
    if _allows_wide_tile(a, b, a.block, device) and stored_k >= 768 and is_well_filled:
        block_n = 512
    block_n = power_of_2(out.shape[1], 16, block_n)
    while block_n > 64 and programs(block_n) < device.multiprocessors:
        block_n //= 2
    config = MatmulConfig.portable(block_m, block_n, a.block[1], a, method, device)
    allows_multi_tile = batches.summed == 1 and a.block[0] == block_m and out.data.dtype.itemsize == 2
    if device.is_hopper and (block_m, block_n) == (128, 256) and allows_multi_tile:
        for tiles in (2,) if out.transposed else (4, 2):
            if out.shape[1] % (block_n * tiles) == 0 and programs(block_n * tiles) >= 3 * device.multiprocessors:
                return dataclasses.replace(config, tiles_per_program=tiles, swizzle=2)
    return dataclasses.replace(config, swizzle=1 if block_n == 512 else 2)


def _for_spgemm(
    config: MatmulConfig, a: Operand, b: Operand, out: Operand, batches: Batches, device: Device
) -> MatmulConfig:
    """Adapts `config` to two sparse operands."""
    b_density = b.pattern.capacity / math.prod(b.pattern.grid)
    matches = b_density * a.slots_per_row  # the expected number of block products for each block of the result
    if matches < 8:  # With so few products the prologue matters, and more warps shorten it.
        return dataclasses.replace(config, num_warps=8) if config.block_m * config.block_n == 128 * 128 else config
    if not (device.is_hopper and out.is_sparse):
        return config
    is_one_block_per_tile = a.block == b.block == (config.block_m, config.block_k) and a.shape[1] % config.block_k == 0
    fills_gpu = batches.summed == 1 and batches.matrices * out.pattern.capacity >= 6 * device.multiprocessors
    if (
        is_one_block_per_tile
        and fills_gpu
        and config.block_m <= 64
        and a.data.dtype.itemsize == 2
        and b_density > 1 / 3
    ):
        return dataclasses.replace(config, pairs_blocks=True, swizzle=32)
    if math.prod(b.data.shape[-3:]) * b.data.dtype.itemsize > _HOPPER_CACHED_BYTES:
        return dataclasses.replace(config, swizzle=min(2048 // out.block[1], 32))
    return config


def gathers_better_transposed(a: Operand, b: Operand, out: Operand) -> bool:
    """Whether the SDDMM `a @ b.T` should be computed as its transpose, so that its gathers read whole cache lines."""
    return b.transposed and not a.transposed and out.block[1] * b.data.dtype.itemsize < CACHE_LINE


def for_sddmm(a: Operand, b: Operand, out: Operand, batches: Batches, method: str, device: Device) -> MatmulConfig:
    """The config for the stored blocks of `a @ b.T`, both dense."""
    capacity, total_k = out.pattern.capacity, batches.summed * a.shape[1]
    block_m, block_n = largest_tile(out.block[0], a, method, device)
    if not b.transposed:  # B is contiguous along K, so spend shared memory on whole cache lines, not on width.
        block_n = min(block_n, 256)

    def programs(width: int) -> int:
        return max(batches.matrices * capacity * math.prod(out.block) // (block_m * width), 1)

    # A wide tile pays if K is long enough for the loads to matter, and the block rows have enough blocks to fill it.
    stored_width = out.slots_per_row * out.block[1]
    is_well_filled = stored_width >= 768 and programs(512) >= 1.5 * device.multiprocessors
    if _allows_wide_tile(a, b, out.block, device) and a.shape[1] >= 2048 and is_well_filled:
        return dataclasses.replace(
            MatmulConfig.portable(block_m, 512, 64, a, method, device), swizzle=64, half_width=True
        )
    block_n = power_of_2(min(stored_width, 2 * total_k), out.block[1], block_n)
    max_splits = max(total_k // 1024, 1)
    while block_n > max(out.block[1], 64) and programs(block_n) * max_splits < device.multiprocessors:
        block_n //= 2
    config = MatmulConfig.portable(block_m, block_n, power_of_2(a.shape[1], 16, 64), a, method, device)
    if device.is_hopper and (block_m, block_n, config.block_k) == (64, 256, 32) and not b.transposed:
        config = dataclasses.replace(config, block_k=64, num_stages=2)  # Whole cache lines matter more than stages.
    if programs(block_n) <= (2 if block_m <= 32 else 4) * device.multiprocessors * batches.matrices:
        return dataclasses.replace(
            config, num_splits=min(max(device.multiprocessors // programs(block_n), 1), max_splits)
        )
    # Each matrix takes several waves of programs, so their order matters.
    half_width = block_m <= 32 and block_n >= max(256, 4 * out.block[1])
    return dataclasses.replace(config, swizzle=128 if block_n == 512 else 2048 // block_m, half_width=half_width)


def for_hopper(a: Operand, b: Operand, out: Operand, batches: Batches, device: Device) -> MatmulConfig | str:
    """The config of Hopper's kernel for `a @ b.T`, or the reason to use the portable kernels."""
    if refusal := hopper_operand_refusal(device, a, b, out):
        return refusal
    if b.is_sparse or a.is_sparse == out.is_sparse:
        return "exactly one of the two operands and the result must be sparse"
    block = a.block if a.is_sparse else out.block
    if min(block) < 64:
        return f"both sides of a block must be at least 64, and one is {min(block)}"
    return _hopper_spmm(a, out, batches, device) if a.is_sparse else _hopper_sddmm(b, out, batches, device)


def _hopper_spmm(a: Operand, out: Operand, batches: Batches, device: Device) -> MatmulConfig | str:
    config = MatmulConfig.hopper()
    if a.shape[1] % a.block[1]:  # TMA would load the padding of a partial block, which must not enter the reduction.
        return f"the summed axis must be whole blocks of {a.block[1]}, and has size {a.shape[1]:,}"
    half_tiles_m, tiles_n = grid_of(out.shape, (config.block_m // 2, config.block_n))
    # With blocks of 64 rows, this kernel gains too little unless it runs in clusters of two.
    num_ctas = 2 if a.block[0] == 64 else hopper_cluster_size(tiles_n)
    swizzle = (2 if 2 * math.prod(a.data.shape[-3:]) <= _CACHED_SPARSE_BYTES else 4) // num_ctas
    return (
        hopper_size_refusal(batches.matrices * half_tiles_m * tiles_n / 2, 4 * device.multiprocessors, config)
        or hopper_width_refusal(out.shape[1], config.block_n * num_ctas, waste=8)
        or dataclasses.replace(config, swizzle=swizzle, num_ctas=num_ctas)
    )


def _hopper_sddmm(b: Operand, out: Operand, batches: Batches, device: Device) -> MatmulConfig | str:
    config, area = MatmulConfig.hopper(is_wide=out.block[0] == 64), out.pattern.capacity * math.prod(out.block)
    if out.shape[0] % out.block[0] or out.shape[1] % out.block[1]:
        return f"a sparse result must be whole blocks of {out.block}, and has shape {out.shape}"
    if 2 * area < out.shape[0] * config.block_n:
        return f"the rows of a sparse result must store {config.block_n // 2} entries on average"
    # A long K hides the portable kernel's prologue, and it gathers small or transposed blocks no slower than TMA.
    if batches.summed * b.shape[1] > 2048 and (config.block_m == 64 or b.transposed):
        return (
            "the portable kernel is as fast for a sparse result with sums of over 2,048 terms, "
            "unless it has blocks of 128 rows or more and the second operand is given transposed"
        )
    tiles = batches.matrices * area // (config.block_m * config.block_n)
    refusal = hopper_size_refusal(tiles, 4 * device.multiprocessors, config)
    return refusal or dataclasses.replace(config, swizzle=32, half_width=True)
