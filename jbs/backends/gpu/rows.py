"""Launches softmax, its gradient, and sums and maxima along rows."""

from typing import Any

import jax
import jax.numpy as jnp

from jbs.backends import device
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs_kernels.reduce import reduce_kernel
from jbs_kernels.softmax import softmax_gradient_kernel, softmax_kernel


def softmax(x: Operand, out: Operand, causal: bool) -> jax.Array:
    return _along_rows(softmax_kernel, out, causal, X=x)


def softmax_gradient(y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
    return _along_rows(softmax_gradient_kernel, out, causal, Y=y, G=g)


def _along_rows(kernel: Any, out: Operand, causal: bool, **inputs: Operand) -> jax.Array:
    batches, tiles = Batches.of(*inputs.values(), out), tiling.for_rows(out)
    return launch(
        kernel,
        *(x.data for x in inputs.values()),
        out.lines,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * out.pattern.grid[0] * out.block[0] // tiles.rows,
        tiles=tiles,
        OUT=batches.describe(out),
        CAUSAL=causal,
        **{name: batches.describe(x) for name, x in inputs.items()},
    )


def reduce_rows(x: Operand, out: Operand, maximum: bool) -> jax.Array:
    batches = Batches.of(x, out)
    tiles = tiling.for_reduction(x, batches, device.target())
    partial = jax.ShapeDtypeStruct((*out.data_batch, tiles.splits, *out.shape), jnp.float32)
    result = launch(
        reduce_kernel,
        x.data,
        x.lines,
        batches.overflow(x.layout),
        out=out.data if tiles.splits == 1 else partial,
        programs=batches.matrices * tiles.splits * -(-x.shape[0] // tiles.rows),
        tiles=tiles,
        X=batches.describe(x),
        SUMMED=batches.summed,
        MAXIMUM=maximum,
    )
    return result if tiles.splits == 1 else (result.max(-3) if maximum else result.sum(-3)).astype(out.data.dtype)
