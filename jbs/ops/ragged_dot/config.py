"""Tile selection for the grouped GEMM and its weight gradient, and the conditions for using Hopper's kernels."""

import dataclasses
import math

import jax.numpy as jnp

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.launch.config import power_of_2
from jbs.ops.common.gemm_config import (
    GemmConfig,
    hopper_cluster_size,
    hopper_operand_refusal,
    hopper_size_refusal,
    hopper_width_refusal,
    largest_tile,
)
from jbs.ops.ragged_dot.problem import Product, WeightGradient
from jbs_kernels.hopper.gemm import MAX_CLIPPED_ROWS


@dataclasses.dataclass(frozen=True)
class RaggedDotConfig(GemmConfig):
    """No tile spans two groups of rows. In the weight gradient, `block_k` counts rows of the group.

    With two matrices side by side, each has half of `block_n`.
    """

    num_splits: int = 1  # split-K: the number of partial results


def for_product(problem: Product, method: str, device: Device) -> RaggedDotConfig:
    """Chooses tiles about as tall as the average group, so that most small groups read their weights only once."""
    x, out, groups, sides = problem.x, problem.out, problem.groups, problem.sides
    rows, width = out.shape[0], out.shape[1] * sides
    block_m, block_n = largest_tile(power_of_2(1.5 * rows / groups, 16, 128), x, method, device)
    block_n = power_of_2(width, 16 * sides, min(block_n, 256 if block_m == 128 else 128 * sides))
    tiles_m, splits = math.prod(out.data_batch) * max(rows // block_m, min(groups, rows)), _splits(problem, device)
    while block_n > 64 and splits * tiles_m * width < block_n * device.multiprocessors:
        block_n //= 2
    config = RaggedDotConfig.portable(block_m, block_n, power_of_2(x.shape[1], 16, 64), x, method, device)
    return dataclasses.replace(config, swizzle=8, num_splits=splits, swap_ab=config.swap_ab and block_n >= 64 * sides)


def _splits(problem: Product, device: Device) -> int:
    """Splits K until the tiles fill the GPU a few times, as long as the partial results stay small beside `x`."""
    out, is_plain = problem.out, problem.epilogue is None and not problem.into and not problem.biases
    if not is_plain or out.data_batch or out.data.dtype != jnp.float32:
        return 1
    wanted = math.ceil(2.5 * device.multiprocessors * 128 * 256 / math.prod(out.shape))
    return max(min(wanted, problem.x.shape[1] // max(8 * out.shape[1], 4096), 8), 1)


def for_weight_gradient(problem: WeightGradient, method: str, device: Device) -> RaggedDotConfig:
    """The config for `x.T @ y` in each group. The tiles shrink until there are enough of them to fill the GPU."""
    x, out = problem.x, problem.out
    block_m, block_n = largest_tile(power_of_2(out.shape[0], 16, 128), x, method, device)
    block_n = power_of_2(out.shape[1], 16, min(block_n, 256))
    while max(block_m, block_n) > 64 and math.prod(out.data.shape) < 2 * block_m * block_n * device.multiprocessors:
        block_m, block_n = (block_m, block_n // 2) if block_n >= block_m else (block_m // 2, block_n)
    max_block_k = power_of_2(problem.y.shape[0] / out.data.shape[-3], 16, 64)
    return dataclasses.replace(RaggedDotConfig.portable(block_m, block_n, max_block_k, x, method, device), swizzle=8)


def for_hopper_product(problem: Product, device: Device) -> RaggedDotConfig | str:
    """The config of Hopper's kernel, or the reason to use the portable one."""
    out, groups = problem.out, problem.groups
    config = dataclasses.replace(RaggedDotConfig.hopper(), swizzle=8, num_splits=_splits(problem, device))
    # Sharing B saves more loads, but wastes more at the end of each group.
    config = _clustered(config, problem, problem.sides, shares_b=groups == 1)
    refusal = _hopper_refusal(config, (problem.x, problem.w), out, (out,), problem.sides, device)
    # Groups of a few rows are bound by reading their weights, which the portable kernel's shorter tiles do as fast.
    if not refusal and out.shape[0] < 32 * groups:
        return f"groups must have 32 rows on average, and have {out.shape[0] // groups}"
    return refusal or config


def for_hopper_weight_gradient(problem: WeightGradient, device: Device) -> RaggedDotConfig | str:
    config, out, operands = (
        dataclasses.replace(RaggedDotConfig.hopper(), swizzle=4),
        problem.out,
        (problem.x, problem.y),
    )
    can_pair = hopper_cluster_size(-(-out.shape[0] // config.block_m)) == 2
    config = _clustered(config, problem, 1, shares_b=can_pair and out.data.shape[-3] == 1)
    return _hopper_refusal(config, operands, out, operands, 1, device) or config


def _clustered(
    config: RaggedDotConfig, problem: Product | WeightGradient, sides: int, shares_b: bool
) -> RaggedDotConfig:
    if problem.rows is not None:  # Gathered rows cannot be shared, and programs that share only B are slower.
        return config
    num_ctas = 2 if shares_b else hopper_cluster_size(-(-problem.out.shape[1] * sides // config.block_n))
    return dataclasses.replace(config, num_ctas=num_ctas, shares_b=shares_b)


def _hopper_refusal(
    config: RaggedDotConfig,
    operands: tuple[Operand, Operand],
    out: Operand,
    grouped: tuple[Operand, ...],
    sides: int,
    device: Device,
) -> str | None:
    """`grouped` holds the matrices whose rows are grouped, which TMA must clip."""
    # The kernels store float32 too, but not transposed.
    is_wide = out.data.dtype == jnp.float32 and not out.transposed
    as_narrow = dataclasses.replace(out, data=out.data.update(dtype=jnp.bfloat16)) if is_wide else out
    if refusal := hopper_operand_refusal(device, *operands, as_narrow):
        return refusal
    limit = MAX_CLIPPED_ROWS.value - config.cluster_m
    if any(config.num_splits * math.prod(x.data.shape[:-1]) >= limit for x in grouped):
        return f"the whole batch must have fewer than {limit:,} rows"
    tiles = config.num_splits * sides * math.prod(out.data.shape) // (config.block_m * config.block_n)
    return hopper_size_refusal(tiles, 2 * device.multiprocessors, config) or hopper_width_refusal(
        out.shape[1], config.cluster_n // sides, waste=4
    )
