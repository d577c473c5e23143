"""Launches the Triton kernels for softmax, row reductions and broadcast addition."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core import device
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.rowwise import config as configs
from jbs_kernels.rowwise.broadcast_add import broadcast_add_kernel
from jbs_kernels.rowwise.reduce import row_reduce_kernel
from jbs_kernels.rowwise.softmax import softmax_gradient_kernel, softmax_kernel


def softmax(x: Operand, out: Operand, causal: bool) -> jax.Array:
    return _launch_softmax(softmax_kernel, out, causal, X=x)


def softmax_gradient(y: Operand, g: Operand, out: Operand, causal: bool) -> jax.Array:
    return _launch_softmax(softmax_gradient_kernel, out, causal, Y=y, G=g)


def _launch_softmax(kernel: Any, out: Operand, causal: bool, **inputs: Operand) -> jax.Array:
    """Launches the softmax kernel or its gradient. Each keyword names the kernel's constant for that input."""
    batches, config = Batches.of(*inputs.values(), out), configs.for_softmax(out)
    return launch(
        kernel,
        *(x.data for x in inputs.values()),
        out.csr,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * out.pattern.grid[0] * out.block[0] // config.block_m,
        config=config,
        OUT=batches.describe(out),
        CAUSAL=causal,
        **{name: batches.describe(x) for name, x in inputs.items()},
    )


def reduce_rows(x: Operand, out: Operand, maximum: bool) -> jax.Array:
    batches = Batches.of(x, out)
    config = configs.for_reduction(x, batches, device.target())
    partial = jax.ShapeDtypeStruct((*out.data_batch, config.num_splits, *out.shape), jnp.float32)
    result = launch(
        row_reduce_kernel,
        x.data,
        x.csr,
        batches.overflow(x.layout),
        out=out.data if config.num_splits == 1 else partial,
        programs=batches.matrices * config.num_splits * -(-x.shape[0] // config.block_m),
        config=config,
        X=batches.describe(x),
        SUMMED=batches.summed,
        MAXIMUM=maximum,
    )
    return result if config.num_splits == 1 else (result.max(-3) if maximum else result.sum(-3)).astype(out.data.dtype)


def broadcast_add(a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
    batches, config = Batches.of(a, b, out), configs.for_broadcast_add(out)
    tiles_per_block = math.prod(out.block) // (config.block_m * config.block_n)
    return launch(
        broadcast_add_kernel,
        a.data,
        b.data,
        out.coordinates,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * -(-out.pattern.capacity // config.block_slots) * tiles_per_block,
        config=config,
        A=batches.describe(a, out.block),
        B=batches.describe(b, out.block),
        OUT=batches.describe(out),
        SUBTRACTS=subtracts,
        SCHEDULE=batches.schedule(b.data_batch),
    )
