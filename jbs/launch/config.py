"""The launch options that every family's config inherits.

Configs are pure functions of shapes and of the GPU. Autotuning would cost seconds on each first call, and could change
the order of sums from one run to the next.
"""

import dataclasses
import math

# Two consumer warpgroups, and one more that holds the scheduler and producer warps.
HOPPER_WARPS = 12
CACHE_LINE = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """A kernel receives its config as the compile-time argument `CONFIG`."""

    num_warps: int = 4
    num_stages: int = 1  # the depth of the pipeline that loads tiles ahead of their use
    num_ctas: int = 1  # the programs in a cluster, which run together and share loads
    maxnreg: int | None = None  # the most registers for a thread, so that several programs fit on one SM


def power_of_2(size: float, least: int, most: int) -> int:
    """The smallest power of two that covers `size`, kept between `least` and `most`."""
    return min(max(1 << max(math.ceil(size) - 1, 0).bit_length(), least), most)
