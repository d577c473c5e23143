"""Launches softmax and its gradient."""

from typing import Any

import jax

from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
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
        batches.overflow(out.data.dtype, out.layout),
        out=out.data,
        programs=batches.matrices * out.pattern.grid[0] * out.block[0] // tiles.rows,
        tiles=tiles,
        OUT=batches.describe(out),
        CAUSAL=causal,
        **{name: batches.describe(x) for name, x in inputs.items()},
    )
