"""The tile sizes that the kernels of `matmul` and `ragged_dot` share.

Hopper's 16-bit tiles were measured. The others follow from the limits on registers and shared memory.
"""

import dataclasses
from typing import Any, Self

import jax_triton

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.launch.config import HOPPER_WARPS, LaunchConfig, power_of_2
from jbs.launch.describe import is_aligned
from jbs_kernels.common.specs import Matrix

CACHE_LINE = 128
# Shared memory that a product's kernel needs beside its pipeline, for barriers and layout changes.
_RESERVED_BYTES = 2048


@dataclasses.dataclass(frozen=True)
class GemmConfig(LaunchConfig):
    """A program computes a `block_m` x `block_n` tile of the result, `block_k` terms at a time."""

    block_m: int
    block_n: int
    block_k: int
    swap_ab: bool = False  # whether to multiply the transposes, so that the longer side feeds wgmma's 64 rows
    use_tma: bool = False
    swizzle: int = 1  # the width of an L2 swizzle group: the tiles or blocks that neighbouring programs spread over
    tiles_per_program: int = 1

    @classmethod
    def portable(cls, block_m: int, block_n: int, most_k: int, x: Operand, method: str, device: Device) -> Self:
        """Completes a tile with the largest `block_k` up to `most_k`, and the warps and stages, that fit."""
        size, area = x.data.dtype.itemsize, block_m * block_n
        is_exact = size == 4 and method == "ieee"
        # A tile of eight warps has an SM to itself. Smaller ones must share it to keep it busy.
        warps = power_of_2(area / 512, 1, 8) if is_exact else 8 if area > 128 * 128 else power_of_2(area / 1024, 1, 4)
        budget = (device.shared_memory // (2 if device.is_hopper and warps < 8 else 1)) - _RESERVED_BYTES
        block_k = min(most_k, 16 if is_exact else CACHE_LINE // size)
        while block_k > 16 and 3 * (block_m + block_n) * block_k * size > budget:
            block_k //= 2
        stages = min(budget // ((block_m + block_n) * block_k * size), 4 if size == 2 and area > 64 * 64 else 3)
        swap_ab = device.is_hopper and block_m < 64 <= block_n
        return cls(block_m, block_n, block_k, swap_ab, device.is_hopper, num_warps=warps, num_stages=stages)

    @classmethod
    def hopper(cls, *, is_wide: bool = False) -> Self:
        """Two consumer warpgroups of 64 x 256 each, one above the other or, in a wide tile, side by side."""
        block_m, block_n, stages = (64, 512, 3) if is_wide else (128, 256, 4)
        return cls(block_m, block_n, 64, num_warps=HOPPER_WARPS, num_stages=stages)


def largest_tile(rows: int, x: Operand, method: str, device: Device) -> tuple[int, int]:
    """The tallest tile within `rows`, and how wide it may then be."""
    if x.data.dtype.itemsize == 4:  # Exact float32 runs on plain FMAs, which the compiler unrolls.
        return (min(rows, 64), 64) if method == "ieee" else (min(rows, 128), 128)
    rows = min(rows, 128)
    if device.is_hopper:
        return rows, 512 if rows <= 32 else 256
    return rows, 128 if rows == 128 else 256


def hopper_operand_refusal(device: Device, *operands: Operand) -> str | None:
    """Why Hopper's GEMM kernels cannot take these operands and result, or None if they can."""
    if not device.is_hopper:
        return device.hopper_refusal
    for x in operands:
        if x.data.dtype.itemsize != 2:
            return f"the operands and the result must be bfloat16 or float16, and one is {x.data.dtype}"
        if not is_aligned(x):
            return f"the last axis of each dense array must be a multiple of 8, and one is {x.data.shape[-1]}"
    return None


def hopper_cluster_size(tiles_across: int) -> int:
    """Pairs of programs share their loads, but a pair wastes a program on an odd column of tiles."""
    return 2 if tiles_across % 2 == 0 or tiles_across > 16 else 1


def hopper_width_refusal(width: int, step: int, waste: int) -> str | None:
    """Refuses a result that grows by more than one part in `waste` when its width is rounded up to whole tiles."""
    if -width % step > width // waste:
        return f"rounding the result's side of {width:,} up to a multiple of {step} may add at most 1/{waste} to it"
    return None


def hopper_size_refusal(tiles: float, least: int, config: GemmConfig) -> str | None:
    """Refuses a result with too few tiles to repay a second launch and a longer set-up."""
    if tiles < least:
        return f"the result must fill {least} tiles of {config.block_m} x {config.block_n}, and fills {int(tiles)}"
    return None


def tile_source(x: Operand, matrix: Matrix, rows: int, config: GemmConfig, method: str) -> tuple[Any, Matrix]:
    """What a product's kernel reads `rows` rows of `x` from: a TMA descriptor if one can serve, or the array."""
    height, width = x.data.shape[-2:]
    # TMA would bring in the padding of a block, which must not join the sum over columns.
    if not (config.use_tma and is_aligned(x)) or (matrix.sparse and matrix.partial_columns):
        return x.data, matrix
    box = (1, config.block_k, rows) if x.transposed else (1, rows, config.block_k)
    descriptor = jax_triton.TensorDescriptor.from_array(
        x.data.reshape(-1, height, width), box, round_f32_to_tf32=method == "tf32"
    )
    return descriptor, dataclasses.replace(matrix, tma=True)
