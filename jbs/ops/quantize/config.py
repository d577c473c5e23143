"""Tile sizes for the MX4 quantisation kernels, and the group sizes that they support."""

import dataclasses
from typing import Any

import numpy as np

from jbs.launch.config import LaunchConfig

# One thread holds a group's codes in whole 32-bit words. Other group sizes fall back to the xla backend's code.
GROUP_SIZES = (8, 16, 32, 64)


@dataclasses.dataclass(frozen=True)
class QuantizeConfig(LaunchConfig):
    block_groups: int  # the groups that a program quantises or dequantises


def for_quantize(group_size: int, dtype: Any) -> QuantizeConfig:
    """Sizes the tile so that each thread has 32 elements."""
    warps = np.dtype(dtype).itemsize
    return QuantizeConfig(1024 * warps // group_size, num_warps=warps)


def for_dequantize() -> QuantizeConfig:
    return QuantizeConfig(128)
