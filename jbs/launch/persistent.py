"""Launches Hopper's persistent kernels, and allocates the buffers that they write through TMA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core import device
from jbs.launch.config import LaunchConfig
from jbs.launch.kernel import launch
from jbs_kernels.hopper.allocate import allocate_kernel

_REGISTERS = 2**16  # of an SM
_CLEARED = 1024  # counters for each program of `allocate_kernel`


def allocate(anchors: Sequence[jax.Array], counters: int, *shapes: jax.ShapeDtypeStruct) -> list[jax.Ref]:
    """A buffer of `counters` int32 zeros, for the work counter and any flags, then one or two uninitialised buffers."""
    spare = [jax.ShapeDtypeStruct((1,), jnp.int32)] * (2 - len(shapes))  # The kernel takes two.
    out = jax.ShapeDtypeStruct((counters,), jnp.int32), *shapes, *spare
    programs, sizes = -(-counters // _CLEARED), {"LENGTH": counters, "BLOCK": _CLEARED}
    buffers = launch(allocate_kernel, tuple(anchors), out=out, programs=programs, config=LaunchConfig(), **sizes)
    return [jax.new_ref(buffer) for buffer in buffers[: 1 + len(shapes)]]


def launch_persistent(
    kernel: Any, *args: Any, out: Any = (), work_tiles: int, config: LaunchConfig, **constants: Any
) -> Any:
    """Runs as many programs as the GPU holds at once, or one cluster for each work tile if they are fewer."""
    sharing = _REGISTERS // (32 * config.num_warps * config.maxnreg) if config.maxnreg else 1
    programs = min(work_tiles, -(-sharing * device.target().multiprocessors // config.num_ctas))
    return launch(kernel, *args, out=out, programs=programs, config=config, **constants)
