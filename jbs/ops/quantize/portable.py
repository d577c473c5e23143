"""Launches the Triton kernels for MX4 quantisation and dequantisation."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.launch.kernel import launch
from jbs.ops.quantize import config as configs
from jbs.ops.quantize import xla
from jbs.ops.quantize.config import GROUP_SIZES
from jbs_kernels.quantize.mx4 import dequantize_kernel, quantize_kernel
from jbs_kernels.quantize.specs import Groups


def quantize(x: jax.Array, noise: jax.Array | None, group_size: int, rounding_bias: int) -> jax.Array:
    if group_size not in GROUP_SIZES:
        return xla.quantize(x, noise, group_size, rounding_bias)
    groups, config = _describe(x.shape, group_size), configs.for_quantize(group_size, x.dtype)
    out = jax.ShapeDtypeStruct((*x.shape[:-1], groups.per_row * (group_size // 2 + 1)), jnp.uint8)
    programs = -(-groups.count // config.block_groups)
    return launch(
        quantize_kernel, x, noise, out=out, programs=programs, config=config, X=groups, ROUNDING_BIAS=rounding_bias
    )


def dequantize(packed: jax.Array, group_size: int, length: int, dtype: Any) -> jax.Array:
    if group_size not in GROUP_SIZES:
        return xla.dequantize(packed, group_size, length, dtype)
    out = jax.ShapeDtypeStruct((*packed.shape[:-1], length), dtype)
    groups, config = _describe(out.shape, group_size), configs.for_dequantize()
    return launch(
        dequantize_kernel, packed, out=out, programs=-(-groups.count // config.block_groups), config=config, X=groups
    )


def _describe(shape: Shape, size: int) -> Groups:
    count = math.prod(shape[:-1]) * -(-shape[-1] // size)
    return Groups(count, size, shape[-1], wide=count * size > checks.MAX_EXTENT)
