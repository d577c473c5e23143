"""Launches the kernels for the gradients of the score function's arrays, and sums their partial results."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core import device
from jbs.core.derivative import summed_to
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.attention import config as configs
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Cotangent, Problem, Shapes
from jbs.sparse.layout import grid_of
from jbs_kernels.attention.score_gradients import attention_dbias_kernel, attention_dparams_kernel
from jbs_kernels.attention.specs import Gradient

# A small table is copied up to this many times, and up to this many entries in all.
_COPIES, _COPIED_ENTRIES = 64, 2**20
# Where each program needs an array of its own, there are this many for each matrix, or for each multiprocessor if that
# is more.
_WORKERS_PER_MATRIX, _WORKERS_PER_SM = 64, 4


def score_gradients(problem: Problem, cotangent: Cotangent, batch: Shape, wanted: Shapes) -> dict[str, jax.Array]:
    """The gradient of each wanted array of the score function."""
    assert problem.score is not None
    kinds = {name: problem.score.kinds[problem.score_arrays[name]] for name in wanted}
    gradients: dict[str, jax.Array] = {}
    for kv_major, together in ((False, ("head", "row", "distance", "table")), (True, ("column",))):
        if chosen := {name: x for name, x in wanted.items() if kinds[name] in together}:
            gradients |= _along_tile_rows(problem, cotangent, batch, chosen, kv_major)
    matrices = {name: x for name, x in wanted.items() if kinds[name] == "entry"}
    return gradients | {name: _of_each_entry(problem, cotangent, batch, name, x) for name, x in matrices.items()}


def _along_tile_rows(
    problem: Problem, cotangent: Cotangent, batch: Shape, wanted: Shapes, kv_major: bool
) -> dict[str, jax.Array]:
    assert problem.score is not None
    target, batches = device.target(), Batches(batch, batch)
    config = configs.for_score_gradients(problem, kv_major, target)
    kinds = {name: problem.score.kinds[problem.score_arrays[name]] for name in wanted}
    queries, keys = (length + -length % config.block_m for length in problem.shape)  # in whole tiles
    workers = -(-problem.shape[kv_major] // config.block_m)
    if "distance" in kinds.values():
        workers = min(workers, max(_WORKERS_PER_MATRIX, _WORKERS_PER_SM * target.multiprocessors // batches.matrices))

    def spec(name: str) -> Gradient:
        x = wanted[name]
        if kinds[name] == "distance":
            return Gradient("distance", length=queries + keys, origin=keys)
        copies = min(max(_COPIED_ENTRIES // x.size, 1), _COPIES)
        return Gradient(kinds[name], batches.map_to(x.shape[:-2]), x.shape[-1], copies=copies)

    def run(arrays: dict[str, jax.Array], scales: tuple[jax.Array, ...] = ()) -> dict[str, Any]:
        """For each of `arrays`: the sums for each token, and the array after the kernel has added to it."""
        numbers = tuple(problem.score_arrays[name] for name in arrays)
        inputs, call = Pass(problem, batches, config, kv_major, cotangent, differentiated=numbers).arguments()
        schedule = dataclasses.replace(call.schedule, workers=workers)
        call = dataclasses.replace(call, schedule=schedule, gradients=tuple(map(spec, arrays)))
        out = tuple((jnp.zeros((*batch, problem.shape[kv_major]), jnp.float32), x) for x in arrays.values())
        out = jax.lax.optimization_barrier(out)  # XLA would merge equal zeros, and then log a warning about aliasing.
        programs = batches.matrices * workers
        results = launch(attention_dparams_kernel, inputs, scales, out=out, programs=programs, config=config, CALL=call)
        return dict(zip(arrays, results, strict=True))

    def zeros(name: str) -> jax.Array:
        shape = {"distance": (*batch, workers, queries + keys), "table": wanted[name].shape}.get(kinds[name], (1,))
        return jnp.zeros(shape, jnp.float32)

    gradients, scales = {}, {}
    for name, (sums, array) in run({name: zeros(name) for name in wanted}).items():
        if kinds[name] == "distance":
            gradients[name] = array[..., keys + 1 - problem.shape[1] : keys + problem.shape[0]].sum(-2, keepdims=True)
        elif kinds[name] == "table":
            gradients[name] = array  # So far it has only zeros and NaN.
            scales[name] = _fixed_point_scale(summed_to(sums[..., None, :], (*array.shape[:-1], 1)))
        else:
            gradients[name] = jnp.expand_dims(sums, -1 - kv_major)
    if scales:
        tables = {
            name: jnp.zeros((*wanted[name].shape[:-2], spec(name).copies, spec(name).length, 2), jnp.int32)
            for name in scales
        }
        for name, (_, words) in run(tables, tuple(scales.values())).items():
            gradients[name] += _from_int64(words).sum(-2, keepdims=True) / scales[name]
    return {name: (summed_to(gradients[name], x.shape) * problem.scale).astype(x.dtype) for name, x in wanted.items()}


def _fixed_point_scale(total: jax.Array) -> jax.Array:
    """The power of two that brings a sum of absolute values just below 2^62, so that int64 cannot overflow."""
    exponent = jnp.clip(62 - jnp.frexp(jnp.minimum(total, jnp.finfo(jnp.float32).max))[1], max=120)
    return jax.lax.bitcast_convert_type((exponent + 127).astype(jnp.int32) << 23, jnp.float32)


def _from_int64(words: jax.Array) -> jax.Array:
    """Converts pairs of int32 words to float32. JAX has no int64 by default."""
    low, high = words[..., 0], words[..., 1]
    return (high - (low >> 31)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)


def _of_each_entry(
    problem: Problem, cotangent: Cotangent, batch: Shape, name: str, wanted: jax.ShapeDtypeStruct
) -> jax.Array:
    """The gradient of a matrix, such as a bias, that is dense or block-sparse."""
    assert problem.score is not None
    number = problem.score_arrays[name]
    array = problem.score.arrays[number]
    out = Operand(wanted, array.layout if isinstance(array, Operand) else None)
    config = configs.for_score_gradients(problem, False, device.target(), is_by_tile=True)
    work = Pass(problem, Batches(batch, out.data_batch), config, False, cotangent, differentiated=(number,))
    inputs, call = work.arguments(uses_plan=False)
    return launch(
        attention_dbias_kernel,
        inputs,
        out.coordinates if out.is_sparse else (),
        out=wanted,
        programs=math.prod(wanted.shape[:-2] + grid_of(wanted.shape[-2:], work.tile)),
        config=config,
        CALL=call,
        OUT=work.functions.matrix(out),
    )
