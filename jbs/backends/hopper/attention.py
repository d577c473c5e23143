"""Launches Hopper's kernels for attention and its gradients, or hands the work to the portable ones."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.backends import device
from jbs.backends.gpu import attention as portable
from jbs.backends.gpu.calls import Pass
from jbs.backends.gpu.describe import Batches
from jbs.backends.hopper import attention_tiling as tiling
from jbs.backends.hopper.launch import blanks, descriptor, launch_resident
from jbs.backends.problem import Problem, Statistics
from jbs.checks import Shape
from jbs_kernels.attention.mend import mend_kernel
from jbs_kernels.attention.specs import Heads, Inputs
from jbs_kernels.hopper.backward import hopper_fused_gradient_kernel, hopper_key_gradient_kernel, hopper_query_gradient_kernel
from jbs_kernels.hopper.forward import hopper_attention_kernel
from jbs_kernels.hopper.tensor_cores import HEIGHT


def attend(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    batches = Batches(problem.batch, problem.batch)
    tiles = tiling.choose(problem, batches, "out", device.target())
    if tiles is None:
        return portable.attend(problem)
    out, peak, total = _run(hopper_attention_kernel, Pass(problem, batches, tiles), [problem.value_size])
    return out.reshape(problem.output.shape), peak, total


def attention_gradients(
    problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: portable.Shapes
) -> dict[str, jax.Array]:
    gradients: dict[str, jax.Array] = {}
    if not problem.reproducible:
        side = {name: wanted[name] for name in "kv"}
        batches = portable.side_batches(problem, batch, side)
        work = Pass(problem, batches, tiling.choose(problem, batches, "all", device.target()), True, (g, kept))
        dk, dv, dq = _run(hopper_fused_gradient_kernel, work, [problem.size, problem.value_size])
        return portable.from_shares({"k": dk, "v": dv}, batches, side) | {"q": (dq * problem.scale).astype(g.dtype)}
    for side in portable.sides(wanted):
        batches, flipped = portable.side_batches(problem, batch, side), "q" not in side
        if tiles := tiling.choose(problem, batches, "dk" if flipped else "dq", device.target()):
            kernel = hopper_key_gradient_kernel if flipped else hopper_query_gradient_kernel
            sizes = {"k": problem.size, "v": problem.value_size} if flipped else {"q": problem.size}
            shares = _run(kernel, Pass(problem, batches, tiles, flipped, (g, kept)), list(sizes.values()))
            gradients |= portable.from_shares(dict(zip(sizes, shares, strict=True)), batches, side)
    rest = {name: x for name, x in wanted.items() if name not in gradients}
    return gradients | portable.attention_gradients(problem, g, kept, batch, rest)


def _run(kernel: Any, work: Pass, sizes: Sequence[int]) -> list[jax.Array]:
    """The results with those head sizes and, from a forward pass, the peaks and totals."""
    given, call = work.arguments()
    inputs, tiles = Inputs(*given), work.tiles
    if "sorted" in tiles.options:
        import numpy as np
        r = inputs.records
        inputs = inputs._replace(records=np.concatenate([r.ravel(), np.argsort(-r[..., call.schedule.spans - 1].ravel(), kind="stable").astype("i")]))
        given = tuple(inputs)
    queries = [(inputs.q, call.q)] + ([] if call.g is None else [(inputs.g, call.g)])
    keys = [(inputs.k, call.k), (inputs.v, call.v)]
    own = tuple(_tokens(*x, HEIGHT.value) for x in (keys if work.flipped else queries))
    other = tuple(_tokens(*x, tiles.columns) for x in (queries if work.flipped else keys))
    if work.flipped:
        other += (_statistics(*inputs.statistics, tiles.columns),)

    shapes, outs = zip(*(work.result(size, inputs.q.dtype) for size in sizes), strict=True)
    tickets, *results = blanks([x for x, _ in queries + keys], 2 + work.programs, *shapes)
    written = (tickets, *(_tokens(*x, HEIGHT.value) for x in zip(results, outs, strict=True)))
    if kernel is hopper_fused_gradient_kernel:
        results.append(jax.new_ref(jnp.zeros(inputs.q.shape, jnp.float32)))
        outs += (call.q,)
        written += (dataclasses.replace(_tokens(results[-1], call.q, 64), block_shape=(1, 1, 64, 64)),)
    per_query = () if work.cotangent else (work.problem.per_query,) * 2
    common: dict[str, Any] = {"jobs": work.programs, "CALL": call, "OUTS": outs}
    results += map(jax.new_ref, launch_resident(kernel, given, own, other, written, out=per_query, tiles=tiles, **common))
    if call.schedule.guarded and kernel is not hopper_fused_gradient_kernel:
        careful = dataclasses.replace(tiles, warps=8, stages=1)
        launch_resident(mend_kernel, given, tickets, tuple(results), tiles=careful, **common)
    return [jax.freeze(result) for result in results]


def _tokens(x: Any, heads: Heads, rows: int) -> Any:
    width = heads.heads * heads.size
    shape = (x.size // (heads.length * width), heads.heads, heads.length, heads.size)
    return descriptor(x, shape, (heads.length * width, heads.size, width, 1), (rows, heads.padded))


def _statistics(lse: jax.Array, mean: jax.Array, columns: int) -> Any:
    """Two rows for each matrix of `mean`, in whole tiles: the log-sum-exp in base 2, and the mean."""
    rows = jnp.concatenate([jnp.broadcast_to(lse * math.log2(math.e), mean.shape), mean], axis=-2)
    rows = jnp.pad(jax.lax.collapse(rows, 0, -1), ((0, 0), (0, -mean.shape[-1] % columns)))
    return descriptor(rows, rows.shape, (rows.shape[1], 1), (1, columns), swizzle=0)
