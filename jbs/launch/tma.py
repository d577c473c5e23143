"""TMA descriptors for Hopper's kernels."""

from typing import Any

import jax_triton
from triton.experimental.gluon import language as gl

from jbs.base.checks import Pair, Shape


def descriptor(x: Any, shape: Shape, strides: Shape, tile: Pair, swizzle: int = 128) -> Any:
    """Describes `x`, an array or a Ref, as an array of `shape` that is moved in tiles of its last two axes."""
    layout = gl.NVMMASharedLayout(min(swizzle, tile[1] * x.dtype.itemsize), 8 * x.dtype.itemsize, len(shape))
    return jax_triton.TensorDescriptor(x, shape, strides, (*(1,) * (len(shape) - 2), *tile), layout)


def matrix_descriptor(x: Any, tile: Pair, swizzle: int = 128) -> jax_triton.TensorDescriptor:
    """Describes `x` as a stack of matrices."""
    height, width = x.shape[-2:]
    return descriptor(x, (x.size // (height * width), height, width), (height * width, width, 1), tile, swizzle)
