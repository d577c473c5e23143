"""Tile sizes for the online softmax kernels."""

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
    num_steps: int = 1  # the iterations of each program's main loop


def _row_tiling(rows: Rows, threads: int, unroll: int) -> LogitsConfig:
    """Gives each thread one vector of a tile, and each split up to `unroll` tiles. Short rows share a tile."""
    vectors = rows.length // rows.vector
    columns = power_of_2(vectors / unroll, 2 * rows.vector if rows.has_edges else 1, threads)
    unroll = min(-(-vectors // columns), unroll)
    return LogitsConfig(
        threads // columns, columns, unroll, num_warps=threads // 32, num_splits=-(-vectors // (columns * unroll))
    )


def for_logit_moments(rows: Rows, device: Device) -> LogitsConfig:
    """Reads 8 KiB of logits in each step. Rows are split only if there are too few of them to fill the GPU."""
    config = _row_tiling(rows, 128, 4)
    steps, max_splits = config.num_splits, max(64 * device.multiprocessors // rows.count, 1)
    steps_per_split = -(-steps // max_splits)
    return dataclasses.replace(config, num_steps=steps_per_split, num_splits=-(-steps // steps_per_split))


def for_logit_gradient(rows: Rows) -> LogitsConfig:
    """Each program writes 8 KiB of the gradient."""
    return _row_tiling(rows, 256, 2)
