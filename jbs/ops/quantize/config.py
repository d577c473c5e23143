"""The tile sizes of the MX4 kernels, and the group sizes that they serve."""

import dataclasses
from typing import Any

import numpy as np

from jbs.launch.config import LaunchConfig

# A thread holds a group, as whole words. Other sizes run as on the xla backend.
GROUP_SIZES = (8, 16, 32, 64)


@dataclasses.dataclass(frozen=True)
class QuantizeConfig(LaunchConfig):
    block_groups: int  # the groups that a program packs or unpacks


def for_quantize(group_size: int, dtype: Any) -> QuantizeConfig:
    """A thread has 32 elements."""
    warps = np.dtype(dtype).itemsize
    return QuantizeConfig(1024 * warps // group_size, num_warps=warps)


def for_dequantize() -> QuantizeConfig:
    return QuantizeConfig(128)
