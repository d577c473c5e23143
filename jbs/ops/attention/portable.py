"""The portable backend: launches the Triton FlashAttention kernels, and combines their split-KV results."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbs.base.checks import Shape
from jbs.core import device
from jbs.core.derivative import summed_to
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.attention import config as configs
from jbs.ops.attention import xla
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Cotangent, Problem, Shapes, Statistics
from jbs.ops.attention.score_gradients import score_gradients
from jbs_kernels.attention.backward import attention_dkv_kernel, attention_dq_kernel
from jbs_kernels.attention.combine import attention_merge_kernel
from jbs_kernels.attention.forward import attention_kernel


def _launch_pass(kernel: Any, work: Pass, out: Any) -> Any:
    inputs, call = work.arguments()
    return launch(kernel, inputs, out=out, programs=work.programs, config=work.config, CALL=call)


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    batches = Batches(problem.batch, problem.batch)
    work = Pass(problem, batches, configs.for_forward(problem, batches, device.target()))
    return merged_splits(work, *_launch_pass(attention_kernel, work, work.forward_results))


def merged_splits(
    work: Pass, outs: jax.Array, row_maxes: jax.Array, row_sums: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output and each query's `row_max` and `row_sum`. Splits are weighted by their share of the softmax."""
    problem = work.problem
    if work.config.num_splits == 1:
        return outs.reshape(problem.output.shape), row_maxes[0], row_sums[0]
    rows, config = math.prod(problem.per_query.shape), configs.for_merge(problem, work.config.num_splits)
    merged: tuple[jax.Array, jax.Array, jax.Array] = launch(
        attention_merge_kernel,
        outs,
        row_maxes,
        row_sums,
        out=(problem.output, problem.per_query, problem.per_query),
        programs=-(-rows // config.block_m),
        config=config,
        X=work.describe_result(outs.shape),
        ROWS=rows,
    )
    return merged


def backward(
    problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    if wanted and not configs.backward_fits(problem, device.target()):
        return xla.backward(problem, dout, stats, batch, wanted)
    cotangent = dout, stats
    gradients: dict[str, jax.Array] = {}
    for side in split_by_kernel(wanted):
        gradients |= _token_gradients(problem, cotangent, batch, side)
    rest = {name: x for name, x in wanted.items() if name not in gradients}
    return gradients | (score_gradients(problem, cotangent, batch, rest) if rest else {})


def split_by_kernel(wanted: Shapes) -> list[Shapes]:
    """Groups the wanted gradients by the kernel that computes them: that of `q`, then those of `k` and `v`."""
    return [side for names in ("q", "kv") if (side := {name: wanted[name] for name in names if name in wanted})]


def kernel_batches(problem: Problem, batch: Shape, side: Shapes) -> Batches:
    """The batch shapes of the dQ or the dK/dV kernel.

    One program computes both dK and dV, so it sums only along the axes over which both k and v are broadcast.
    """
    arrays = [*side.values(), *(() if "q" in side else (problem.k, problem.v))]
    leading = np.broadcast_shapes(*(x.shape[:-4] for x in arrays))
    return Batches(batch, (*leading, problem.heads[0], problem.heads[1] if "q" in side else 1))


def sum_partials(results: Sequence[jax.Array], batches: Batches, side: Shapes) -> dict[str, jax.Array]:
    """Sums a backward kernel's results over its splits, and over the batch axes that it could not sum itself."""
    leading, partials = batches.result[:-2], dict(zip("q" if "q" in side else "kv", results, strict=True))
    return {
        name: summed_to(partials[name].reshape((-1, *leading, *x.shape[-4:])), (1, *x.shape))[0].astype(x.dtype)
        for name, x in side.items()
    }


def _token_gradients(problem: Problem, cotangent: Cotangent, batch: Shape, side: Shapes) -> dict[str, jax.Array]:
    kv_major, batches = "q" not in side, kernel_batches(problem, batch, side)
    work = Pass(
        problem, batches, configs.for_backward(problem, batches, kv_major, device.target()), kv_major, cotangent
    )
    return sum_partials(
        _launch_pass(attention_dkv_kernel if kv_major else attention_dq_kernel, work, work.results), batches, side
    )
