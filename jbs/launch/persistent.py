"""Launches Hopper's persistent kernels, and allocates the buffers that they write through TMA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core import device
from jbs.launch.config import LaunchConfig
from jbs.launch.kernel import launch
from jbs_kernels.hopper.allocate import allocate_kernel

_REGISTERS = 2**16  # in the register file of one SM
_COUNTERS_PER_PROGRAM = 1024  # the counters that one program of `allocate_kernel` zeroes


def allocate(anchors: Sequence[jax.Array], counters: int, *shapes: jax.ShapeDtypeStruct) -> list[jax.Ref]:
    """Returns Refs to `counters` int32 zeros, for the work counter and any flags, and to the uninitialised `shapes`.

    There may be up to three `shapes`. `anchors` are the inputs of the kernel that will use the buffers. Depending on
    them keeps XLA from allocating early, or from merging the allocations of two layers.
    """
    spare = [jax.ShapeDtypeStruct((1,), jnp.int32)] * (3 - len(shapes))  # The kernel takes three.
    out = jax.ShapeDtypeStruct((counters,), jnp.int32), *shapes, *spare
    programs, sizes = -(-counters // _COUNTERS_PER_PROGRAM), {"LENGTH": counters, "BLOCK": _COUNTERS_PER_PROGRAM}
    buffers = launch(allocate_kernel, tuple(anchors), out=out, programs=programs, config=LaunchConfig(), **sizes)
    return [jax.new_ref(buffer) for buffer in buffers[: 1 + len(shapes)]]


def launch_persistent(
    kernel: Any, *args: Any, out: Any = (), work_tiles: int, config: LaunchConfig, **constants: Any
) -> Any:
    """Runs as many programs as the GPU holds at once, or one cluster for each work tile if they are fewer."""
    programs_per_sm = _REGISTERS // (32 * config.num_warps * config.maxnreg) if config.maxnreg else 1
    programs = min(work_tiles, -(-programs_per_sm * device.target().multiprocessors // config.num_ctas))
    return launch(kernel, *args, out=out, programs=programs, config=config, **constants)
