"""Launches attention and its gradients."""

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


def _walk(kernel: Any, work: Pass, out: Any, **constants: Any) -> Any:
    inputs, call = work.arguments()
    return launch(kernel, inputs, out=out, programs=work.programs, config=work.config, CALL=call, **constants)


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output and, for each query, the highest score and the sum of the weights relative to it."""
    batches = Batches(problem.batch, problem.batch)
    work = Pass(problem, batches, configs.for_forward(problem, batches, device.target()))
    per_query = jax.ShapeDtypeStruct((work.config.num_splits, *problem.per_query.shape), jnp.float32)
    outs, peaks, totals = _walk(attention_kernel, work, (*work.results, per_query, per_query))
    if work.config.num_splits == 1:
        return outs.reshape(problem.output.shape), peaks[0], totals[0]
    peak = peaks.max(0, keepdims=True)
    weights = totals * jnp.exp(peaks - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(0, keepdims=True)
    out = (outs * jnp.moveaxis(weights / jnp.where(total == 0, 1, total), -1, -4)).sum(0)
    return out.reshape(problem.output.shape).astype(problem.q.dtype), peak[0], total[0]


def backward(problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: Shapes) -> dict[str, jax.Array]:
    cotangent = g, kept
    gradients: dict[str, jax.Array] = {}
    for side in sides(wanted):
        gradients |= _token_gradients(problem, cotangent, batch, side)
    along_rows = {name: x for name, x in wanted.items() if name not in gradients}
    if problem.bias is not None and "bias" in wanted:
        rows, columns = problem.bias.shape
        if problem.bias.is_sparse or min(rows, columns) > 1:
            gradients["bias"] = _bias_gradient(problem, cotangent, batch, along_rows.pop("bias"))
        elif columns > 1:
            gradients |= _line_sums(problem, cotangent, batch, {"bias": along_rows.pop("bias")}, flipped=True)
    if along_rows:
        gradients |= _line_sums(problem, cotangent, batch, along_rows, flipped=False)
    return gradients


def _summed_to(values: jax.Array, shape: Shape) -> jax.Array:
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    return values.sum(axes, keepdims=True) if axes else values


def sides(wanted: Shapes) -> list[Shapes]:
    """Of the wanted gradients, that of `q`, and those of `k` and `v`. Each side has a kernel."""
    return [side for names in ("q", "kv") if (side := {name: wanted[name] for name in names if name in wanted})]


def side_batches(problem: Problem, batch: Shape, side: Shapes) -> Batches:
    """One program holds both keys and values, so it sums only along the axes that share both."""
    held = [*side.values(), *(() if "q" in side else (problem.k, problem.v))]
    leading = np.broadcast_shapes(*(x.shape[:-4] for x in held))
    return Batches(batch, (*leading, problem.heads[0], problem.heads[1] if "q" in side else 1))


def from_shares(results: Sequence[jax.Array], batches: Batches, side: Shapes) -> dict[str, jax.Array]:
    """Sums what a side's kernel wrote over its splits, and over the batch axes that it could not."""
    leading, shares = batches.result[:-2], dict(zip("q" if "q" in side else "kv", results, strict=True))
    return {
        name: _summed_to(shares[name].reshape((-1, *leading, *x.shape[-4:])), (1, *x.shape))[0].astype(x.dtype)
        for name, x in side.items()
    }


def _token_gradients(problem: Problem, cotangent: Cotangent, batch: Shape, side: Shapes) -> dict[str, jax.Array]:
    flipped, batches = "q" not in side, side_batches(problem, batch, side)
    work = Pass(problem, batches, configs.for_backward(problem, batches, flipped, device.target()), flipped, cotangent)
    return from_shares(
        _walk(attention_dkv_kernel if flipped else attention_dq_kernel, work, work.results), batches, side
    )


def _line_sums(
    problem: Problem, cotangent: Cotangent, batch: Shape, wanted: Shapes, *, flipped: bool
) -> dict[str, jax.Array]:
    """The gradients that are sums along the rows of the scores or, if flipped, along the columns."""
    work = Pass(
        problem, Batches(batch, batch), configs.for_terms(problem, flipped, device.target()), flipped, cotangent
    )
    sums = jax.ShapeDtypeStruct((*batch, len(SUMS), problem.shape[flipped]), jnp.float32)
    logits = jax.ShapeDtypeStruct(batch + wanted["logits"].shape[-2:] if "logits" in wanted else (1,), jnp.float32)
    matrix = work.matrix(Operand(logits)) if "logits" in wanted else None
    sums, logits = _walk(attention_dparams_kernel, work, (sums, logits), LOGITS=matrix)
    found = {name: jnp.expand_dims(sums[..., row, :], -1 - flipped) for row, name in enumerate(SUMS)}
    return {name: _summed_to(found.get(name, logits), x.shape).astype(x.dtype) for name, x in wanted.items()}


def _bias_gradient(problem: Problem, cotangent: Cotangent, batch: Shape, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    assert problem.bias is not None
    out = Operand(wanted, problem.bias.layout)
    work = Pass(
        problem, Batches(batch, out.data_batch), configs.for_terms(problem, False, device.target()), False, cotangent
    )
    inputs, call = work.arguments(walks=False)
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
