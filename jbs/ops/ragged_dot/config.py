"""The tile sizes of `ragged_dot` and of its weights' gradient, and which of them take Hopper's kernels."""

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
    """No tile of rows spans two groups. In the weights' gradient, `block_k` counts rows of the group."""


def for_product(x: Operand, w: Operand, out: Operand, method: str, device: Device) -> RaggedDotConfig:
    """The config that are about as tall as a group, so that small groups mostly read their matrix once."""
    groups = w.data.shape[-3]
    rows, columns = largest_tile(power_of_2(1.5 * x.shape[0] / groups, 16, 128), x, method, device)
    columns = power_of_2(out.shape[1], 16, min(columns, 256 if rows == 128 else 128))
    turns = math.prod(out.data_batch) * max(x.shape[0] // rows, min(groups, x.shape[0]))
    while columns > 64 and turns * out.shape[1] < columns * device.multiprocessors:
        columns //= 2
    return dataclasses.replace(
        RaggedDotConfig.portable(rows, columns, power_of_2(x.shape[1], 16, 64), x, method, device), swizzle=8
    )


def for_weight_gradient(x: Operand, out: Operand, method: str, device: Device) -> RaggedDotConfig:
    """The config for `x.T @ y` in each group. They shrink until there are enough to fill the GPU."""
    rows, columns = largest_tile(power_of_2(out.shape[0], 16, 128), x, method, device)
    columns = power_of_2(out.shape[1], 16, min(columns, 256))
    while max(rows, columns) > 64 and math.prod(out.data.shape) < 2 * rows * columns * device.multiprocessors:
        rows, columns = (rows, columns // 2) if columns >= rows else (rows // 2, columns)
    depth = power_of_2(x.shape[0] / out.data.shape[-3], 16, 64)
    return dataclasses.replace(RaggedDotConfig.portable(rows, columns, depth, x, method, device), swizzle=8)


def for_hopper_product(x: Operand, w: Operand, out: Operand, device: Device) -> RaggedDotConfig | str:
    """The config of Hopper's kernel, or the reason to use the portable one."""
    config, groups = _for_hopper((x, w, out), (out,), device, swizzle=8), w.data.shape[-3]
    # Groups of a few rows only stream their matrices, which the portable kernel's lower tiles do as well.
    if not isinstance(config, str) and x.shape[0] < 32 * groups:
        return f"groups must have 32 rows on average, and have {x.shape[0] // groups}"
    return config


def for_hopper_weight_gradient(x: Operand, y: Operand, out: Operand, device: Device) -> RaggedDotConfig | str:
    return _for_hopper((x, y, out), (x, y), device, swizzle=4)


def _for_hopper(
    operands: tuple[Operand, ...], grouped: tuple[Operand, ...], device: Device, swizzle: int
) -> RaggedDotConfig | str:
    """The last of `operands` is the result. `grouped` has those among them whose rows lie in groups."""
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
