"""The portable backend: launches the Triton FlashAttention kernels, and combines their split-KV results."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core import device
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.attention import config as configs
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Problem, Shapes, Statistics
from jbs.sparse.layout import grid_of
from jbs_kernels.attention.backward import attention_dkv_kernel, attention_dq_kernel
from jbs_kernels.attention.forward import attention_kernel
from jbs_kernels.attention.score_gradients import SUMS, attention_dbias_kernel, attention_dparams_kernel

type Cotangent = tuple[jax.Array, Statistics]


def _launch_pass(kernel: Any, work: Pass, out: Any, **constants: Any) -> Any:
    inputs, call = work.arguments()
    return launch(kernel, inputs, out=out, programs=work.programs, config=work.config, CALL=call, **constants)


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output and each query's `row_max` and `row_sum`. Splits are weighted by their share of the softmax."""
    batches = Batches(problem.batch, problem.batch)
    work = Pass(problem, batches, configs.for_forward(problem, batches, device.target()))
    per_query = jax.ShapeDtypeStruct((work.config.num_splits, *problem.per_query.shape), jnp.float32)
    outs, row_maxes, row_sums = _launch_pass(attention_kernel, work, (*work.results, per_query, per_query))
    if work.config.num_splits == 1:
        return outs.reshape(problem.output.shape), row_maxes[0], row_sums[0]
    row_max = row_maxes.max(0, keepdims=True)
    weights = row_sums * jnp.exp(row_maxes - jnp.where(row_max == -jnp.inf, 0, row_max))
    row_sum = weights.sum(0, keepdims=True)
    out = (outs * jnp.moveaxis(weights / jnp.where(row_sum == 0, 1, row_sum), -1, -4)).sum(0)
    return out.reshape(problem.output.shape).astype(problem.q.dtype), row_max[0], row_sum[0]


def backward(
    problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    cotangent = dout, stats
    gradients: dict[str, jax.Array] = {}
    for side in split_by_kernel(wanted):
        gradients |= _token_gradients(problem, cotangent, batch, side)
    along_rows = {name: x for name, x in wanted.items() if name not in gradients}
    if problem.bias is not None and "bias" in wanted:
        rows, columns = problem.bias.shape
        if problem.bias.is_sparse or min(rows, columns) > 1:
            gradients["bias"] = _bias_gradient(problem, cotangent, batch, along_rows.pop("bias"))
        elif columns > 1:
            gradients |= _parameter_gradients(
                problem, cotangent, batch, {"bias": along_rows.pop("bias")}, kv_major=True
            )
    if along_rows:
        gradients |= _parameter_gradients(problem, cotangent, batch, along_rows, kv_major=False)
    return gradients


def _summed_to(values: jax.Array, shape: Shape) -> jax.Array:
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    return values.sum(axes, keepdims=True) if axes else values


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
        name: _summed_to(partials[name].reshape((-1, *leading, *x.shape[-4:])), (1, *x.shape))[0].astype(x.dtype)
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


def _parameter_gradients(
    problem: Problem, cotangent: Cotangent, batch: Shape, wanted: Shapes, *, kv_major: bool
) -> dict[str, jax.Array]:
    """The score modifiers' gradients that are sums over the keys or, if `kv_major`, over the queries."""
    work = Pass(
        problem,
        Batches(batch, batch),
        configs.for_score_gradients(problem, kv_major, device.target()),
        kv_major,
        cotangent,
    )
    sums = jax.ShapeDtypeStruct((*batch, len(SUMS), problem.shape[kv_major]), jnp.float32)
    relative_scores = jax.ShapeDtypeStruct(
        batch + wanted["relative_scores"].shape[-2:] if "relative_scores" in wanted else (1,), jnp.float32
    )
    matrix = work.matrix(Operand(relative_scores)) if "relative_scores" in wanted else None
    sums, relative_scores = _launch_pass(attention_dparams_kernel, work, (sums, relative_scores), RELATIVE=matrix)
    found = {name: jnp.expand_dims(sums[..., row, :], -1 - kv_major) for row, name in enumerate(SUMS)}
    return {name: _summed_to(found.get(name, relative_scores), x.shape).astype(x.dtype) for name, x in wanted.items()}


def _bias_gradient(problem: Problem, cotangent: Cotangent, batch: Shape, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    """The gradient of a bias that varies with both the query and the key, dense or block-sparse."""
    assert problem.bias is not None
    out = Operand(wanted, problem.bias.layout)
    work = Pass(
        problem,
        Batches(batch, out.data_batch),
        configs.for_score_gradients(problem, False, device.target()),
        False,
        cotangent,
    )
    inputs, call = work.arguments(uses_plan=False)
    return launch(
        attention_dbias_kernel,
        inputs,
        out.coordinates if out.is_sparse else (),
        out=wanted,
        programs=math.prod(wanted.shape[:-2] + grid_of(wanted.shape[-2:], work.tile)),
        config=work.config,
        CALL=call,
        OUT=work.matrix(out),
    )
