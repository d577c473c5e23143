"""Tile selection for the grouped GEMM and its weight gradient, and the conditions for using Hopper's kernels."""

import dataclasses
import math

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
from jbs_kernels.hopper.gemm import MAX_CLIPPED_ROWS


@dataclasses.dataclass(frozen=True)
class RaggedDotConfig(GemmConfig):
    """No tile spans two groups of rows. In the weight gradient, `block_k` counts rows of the group."""


def for_product(x: Operand, w: Operand, out: Operand, method: str, device: Device) -> RaggedDotConfig:
    """Chooses tiles about as tall as the average group, so that most small groups read their weights only once."""
    groups = w.data.shape[-3]
    block_m, block_n = largest_tile(power_of_2(1.5 * x.shape[0] / groups, 16, 128), x, method, device)
    block_n = power_of_2(out.shape[1], 16, min(block_n, 256 if block_m == 128 else 128))
    tiles_m = math.prod(out.data_batch) * max(x.shape[0] // block_m, min(groups, x.shape[0]))
    while block_n > 64 and tiles_m * out.shape[1] < block_n * device.multiprocessors:
        block_n //= 2
    return dataclasses.replace(
        RaggedDotConfig.portable(block_m, block_n, power_of_2(x.shape[1], 16, 64), x, method, device), swizzle=8
    )


def for_weight_gradient(x: Operand, out: Operand, method: str, device: Device) -> RaggedDotConfig:
    """The config for `x.T @ y` in each group. The tiles shrink until there are enough of them to fill the GPU."""
    block_m, block_n = largest_tile(power_of_2(out.shape[0], 16, 128), x, method, device)
    block_n = power_of_2(out.shape[1], 16, min(block_n, 256))
    while max(block_m, block_n) > 64 and math.prod(out.data.shape) < 2 * block_m * block_n * device.multiprocessors:
        block_m, block_n = (block_m, block_n // 2) if block_n >= block_m else (block_m // 2, block_n)
    max_block_k = power_of_2(x.shape[0] / out.data.shape[-3], 16, 64)
    return dataclasses.replace(RaggedDotConfig.portable(block_m, block_n, max_block_k, x, method, device), swizzle=8)


def for_hopper_product(x: Operand, w: Operand, out: Operand, device: Device) -> RaggedDotConfig | str:
    """The config of Hopper's kernel, or the reason to use the portable one."""
    config, groups = _for_hopper((x, w, out), (out,), device, swizzle=8), w.data.shape[-3]
    # Groups of a few rows are bound by reading their weights, which the portable kernel's shorter tiles do as fast.
    if not isinstance(config, str) and x.shape[0] < 32 * groups:
        return f"groups must have 32 rows on average, and have {x.shape[0] // groups}"
    return config


def for_hopper_weight_gradient(x: Operand, y: Operand, out: Operand, device: Device) -> RaggedDotConfig | str:
    return _for_hopper((x, y, out), (x, y), device, swizzle=4)


def _for_hopper(
    operands: tuple[Operand, ...], grouped: tuple[Operand, ...], device: Device, swizzle: int
) -> RaggedDotConfig | str:
    """The last of `operands` is the result. `grouped` holds those whose rows are grouped, which TMA must clip."""
    config, out = RaggedDotConfig.hopper(), operands[-1]
    if refusal := hopper_operand_refusal(device, *operands):
        return refusal
    limit = MAX_CLIPPED_ROWS.value - config.block_m
    if any(math.prod(x.data.shape[:-1]) >= limit for x in grouped):
        return f"the whole batch must have fewer than {limit:,} rows"
    num_ctas = hopper_cluster_size(-(-out.shape[1] // config.block_n))
    tiles = math.prod(out.data.shape) // (config.block_m * config.block_n)
    return (
        hopper_size_refusal(tiles, 2 * device.multiprocessors, config)
        or hopper_width_refusal(out.shape[1], config.block_n * num_ctas, waste=4)
        or dataclasses.replace(config, swizzle=swizzle, num_ctas=num_ctas)
    )
