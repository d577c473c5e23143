"""Launches the kernels that pack and unpack MX4."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs import checks
from jbs.backends import xla
from jbs.backends.gpu import embedding_tiling
from jbs.backends.gpu.launch import launch
from jbs.checks import Shape
from jbs_kernels.mx4 import dequantize_kernel, quantize_kernel
from jbs_kernels.specs import Groups

# A thread holds a group, as whole words. Other sizes run as on the xla backend.
GROUP_SIZES = (8, 16, 32, 64)


def quantize(x: jax.Array, noise: jax.Array | None, group_size: int, nudge: int) -> jax.Array:
    if group_size not in GROUP_SIZES:
        return xla.quantize(x, noise, group_size, nudge)
    groups, tiles = _describe(x.shape, group_size), embedding_tiling.for_quantize(group_size, x.dtype)
    out = jax.ShapeDtypeStruct((*x.shape[:-1], groups.in_a_row * (group_size // 2 + 1)), jnp.uint8)
    programs = -(-groups.count // tiles.rows)
    return launch(quantize_kernel, x, noise, out=out, programs=programs, tiles=tiles, X=groups, NUDGE=nudge)


def dequantize(packed: jax.Array, group_size: int, length: int, dtype: Any) -> jax.Array:
    if group_size not in GROUP_SIZES:
        return xla.dequantize(packed, group_size, length, dtype)
    out = jax.ShapeDtypeStruct((*packed.shape[:-1], length), dtype)
    groups, tiles = _describe(out.shape, group_size), embedding_tiling.for_dequantize()
    return launch(dequantize_kernel, packed, out=out, programs=-(-groups.count // tiles.rows), tiles=tiles, X=groups)


def _describe(shape: Shape, size: int) -> Groups:
    count = math.prod(shape[:-1]) * -(-shape[-1] // size)
    return Groups(count, size, shape[-1], wide=count * size > checks.MAX_EXTENT)
