"""What launching any of Hopper's kernels takes: buffers to write to, TMA descriptors, and a resident grid."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from triton.experimental.gluon import language as gl

from jbs.backends import device
from jbs.backends.gpu.launch import launch
from jbs.backends.hopper import compiler
from jbs.checks import Pair, Shape
from jbs_kernels.blank import blank_kernel
from jbs_kernels.specs import Tiles

# Two warpgroups that multiply, and one that holds the warps that load.
WARPS = 12
_REGISTERS = 2**16  # of a multiprocessor


def blanks(anchors: Sequence[jax.Array], tickets: int, *shapes: jax.ShapeDtypeStruct) -> list[jax.Ref]:
    """A buffer of that many int32 zeros, then one or two buffers that hold anything."""
    counters, tiles = jax.ShapeDtypeStruct((tickets,), jnp.int32), Tiles(1, 1024)
    spare = [jax.ShapeDtypeStruct((1,), jnp.int32)] * (2 - len(shapes))  # The kernel takes two.
    out, programs = (counters, *shapes, *spare), -(-tickets // tiles.columns)
    buffers = launch(blank_kernel, tuple(anchors), out=out, programs=programs, tiles=tiles, LENGTH=tickets)
    return [jax.new_ref(buffer) for buffer in buffers[: 1 + len(shapes)]]


def descriptor(x: Any, shape: Shape, strides: Shape, tile: Pair, swizzle: int = 128) -> Any:
    """Describes `x`, an array or a Ref, as an array of `shape` that is moved in tiles of its last two axes."""
    layout = gl.NVMMASharedLayout(swizzle, 8 * x.dtype.itemsize, len(shape))
    return jax_triton.TensorDescriptor(x, shape, strides, (*(1,) * (len(shape) - 2), *tile), layout)


def panels(x: Any, tile: Pair) -> jax_triton.TensorDescriptor:
    """Describes `x` as a stack of matrices."""
    height, width = x.shape[-2:]
    return descriptor(x, (x.size // (height * width), height, width), (height * width, width, 1), tile)


def launch_resident(kernel: Any, *args: Any, out: Any = (), jobs: int, tiles: Tiles, **constants: Any) -> Any:
    """Runs as many programs as the GPU holds at once, or one cluster for each job if they are fewer."""
    compiler.install()
    sharing = _REGISTERS // (32 * tiles.warps * tiles.registers) if tiles.registers else 1
    programs = min(jobs, -(-sharing * device.target().multiprocessors // tiles.cluster))
    return launch(kernel, *args, out=out, programs=programs, tiles=tiles, **constants)
