"""GEMM tile configuration that `matmul` and `ragged_dot` share, and the conditions for using Hopper's kernels.

The tile sizes for 16-bit dtypes on Hopper were measured. The others follow from the limits on registers and shared
memory.
"""

import dataclasses
from typing import Any, Self

import jax_triton

from jbs.core.device import LEAST_SHARED_MEMORY, Device
from jbs.core.operand import Operand
from jbs.launch.config import CACHE_LINE, HOPPER_WARPS, LaunchConfig, power_of_2
from jbs.launch.describe import is_aligned
from jbs_kernels.common.specs import Matrix

# Shared memory that a GEMM kernel needs beside its pipeline, for barriers and layout conversions.
_RESERVED_BYTES = 2048


@dataclasses.dataclass(frozen=True)
class GemmConfig(LaunchConfig):
    """A program computes a `block_m` x `block_n` tile of the result, in steps of `block_k` along K."""

    block_m: int
    block_n: int
    block_k: int
    swap_ab: bool = False  # whether to compute the transposed tile, so that its longer side fills wgmma's M of 64
    use_tma: bool = False
    swizzle: int = 1  # the size of an L2 swizzle group, in rows or columns of tiles or blocks
    tiles_per_program: int = 1  # how many adjacent tiles along N a program computes, in `spmm_multi_tile_kernel`
    shares_b: bool = False  # whether a cluster's programs divide its rows and share B, not its columns and share A

    @property
    def cluster_m(self) -> int:
        """The rows of a cluster's tile."""
        return self.block_m * (self.num_ctas if self.shares_b else 1)

    @property
    def cluster_n(self) -> int:
        return self.block_n * (1 if self.shares_b else self.num_ctas)

    @classmethod
    def portable(cls, block_m: int, block_n: int, max_block_k: int, x: Operand, method: str, device: Device) -> Self:
        """A portable kernel's config for this tile, with the largest `block_k`, and the warps and stages, that fit."""
        itemsize, area = x.data.dtype.itemsize, block_m * block_n
        is_ieee_float32 = itemsize == 4 and method == "ieee"
        # A program of eight warps has an SM to itself. Smaller programs must share an SM to keep it busy.
        warps = (
            power_of_2(area / 512, 1, 8)
            if is_ieee_float32
            else 8
            if area > 128 * 128
            else power_of_2(area / 1024, 1, 4)
        )
        shares_sm = warps < 8 and device.shared_memory > LEAST_SHARED_MEMORY
        budget = device.shared_memory // (2 if shares_sm else 1) - _RESERVED_BYTES
        block_k = min(max_block_k, 16 if is_ieee_float32 else CACHE_LINE // itemsize)
        while block_k > 16 and 3 * (block_m + block_n) * block_k * itemsize > budget:
            block_k //= 2
        stages = min(budget // ((block_m + block_n) * block_k * itemsize), 4 if itemsize == 2 and area > 64 * 64 else 3)
        swap_ab = device.is_hopper and block_m < 64 <= block_n
        return cls(block_m, block_n, block_k, swap_ab, device.is_hopper, num_warps=warps, num_stages=stages)

    @classmethod
    def hopper(cls, *, is_wide: bool = False) -> Self:
        """Two consumer warpgroups compute 64 x 256 each. They split the tile along M, or along N if it is wide."""
        block_m, block_n, stages = (64, 512, 3) if is_wide else (128, 256, 4)
        return cls(block_m, block_n, 64, num_warps=HOPPER_WARPS, num_stages=stages)


def largest_tile(rows: int, x: Operand, method: str, device: Device) -> tuple[int, int]:
    """The largest `(block_m, block_n)` for a portable kernel, with `block_m` at most `rows`."""
    if x.data.dtype.itemsize == 4:  # IEEE float32 runs on plain FMAs, which the compiler unrolls.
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


def hopper_cluster_size(tiles_n: int) -> int:
    """A cluster of two shares its loads, but it wastes a program if the number of tiles along N is odd."""
    return 2 if tiles_n % 2 == 0 or tiles_n > 16 else 1


def hopper_width_refusal(width: int, step: int, waste: int) -> str | None:
    """Refuses a result that grows by more than one part in `waste` when its width is rounded up to whole tiles."""
    if -width % step > width // waste:
        return f"rounding the result's side of {width:,} up to a multiple of {step} may add at most 1/{waste} to it"
    return None


def hopper_size_refusal(tiles: float, min_tiles: int, config: GemmConfig) -> str | None:
    """Refuses a result with too few tiles to repay the launch of `allocate_kernel` and a longer prologue."""
    if tiles < min_tiles:
        return f"the result must fill {min_tiles} tiles of {config.block_m} x {config.block_n}, and fills {int(tiles)}"
    return None


def tile_source(x: Operand, matrix: Matrix, rows: int, config: GemmConfig, method: str) -> tuple[Any, Matrix]:
    """The kernel argument from which to load tiles of `rows` x `block_k` of `x`, and the `Matrix` that describes it.

    The argument is a TMA descriptor where TMA can be used, and otherwise the array itself.
    """
    height, width = x.data.shape[-2:]
    # TMA would load the padding of a partial block, which must not enter the reduction over K.
    if not (config.use_tma and is_aligned(x)) or (matrix.sparse and matrix.partial_columns):
        return x.data, matrix
    box = (1, config.block_k, rows) if x.transposed else (1, rows, config.block_k)
    descriptor = jax_triton.TensorDescriptor.from_array(
        x.data.reshape(-1, height, width), box, round_f32_to_tf32=method == "tf32"
    )
    return descriptor, dataclasses.replace(matrix, tma=True)
