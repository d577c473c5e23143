"""The tile sizes of the kernels for logits."""

import dataclasses

from jbs.core.device import Device
from jbs.launch.config import LaunchConfig, power_of_2
from jbs_kernels.logits.specs import Rows


@dataclasses.dataclass(frozen=True)
class LogitsConfig(LaunchConfig):
    """A tile is `block_m` rows of `block_vectors` aligned vectors, one for each thread."""

    block_m: int
    block_vectors: int
    unroll: int  # the tiles that a program loads in one step
    num_splits: int  # the programs that share a row
    num_steps: int = 1  # of each program


def _along_logits(rows: Rows, threads: int, unroll: int) -> LogitsConfig:
    """One vector a thread, and up to `unroll` such tiles at a time. Short rows share a tile."""
    vectors = rows.length // rows.vector
    columns = power_of_2(vectors / unroll, 2 * rows.vector if rows.has_ends else 1, threads)
    unroll = min(-(-vectors // columns), unroll)
    return LogitsConfig(
        threads // columns, columns, unroll, num_warps=threads // 32, num_splits=-(-vectors // (columns * unroll))
    )


def for_logit_moments(rows: Rows, device: Device) -> LogitsConfig:
    """One read of the logits, 8 KiB a step. Programs share a row only if rows are too few to fill the GPU."""
    config = _along_logits(rows, 128, 4)
    steps, spare = config.num_splits, max(64 * device.multiprocessors // rows.count, 1)
    repeats = -(-steps // spare)
    return dataclasses.replace(config, num_steps=repeats, num_splits=-(-steps // repeats))


def for_logit_gradient(rows: Rows) -> LogitsConfig:
    """The config for 8 KiB of the gradient of logits."""
    return _along_logits(rows, 256, 2)
