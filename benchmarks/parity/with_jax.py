"""Computes jbs's values and gradients as dense arrays, and compares them with those that blksprs saved."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.harness import channel
from benchmarks.harness.blockwise.with_jax import Function
from benchmarks.harness.blockwise.workloads import Problem, is_sparse
from benchmarks.harness.results import JBS, Record
from benchmarks.parity.workloads import FAMILY_OF, OPERATIONS, cotangent, inputs


def attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    return jbs.attention(q[:, :, None], k[:, :, None], v[:, :, None], visible[:, None])[:, :, 0]


def function(name: str, p: Problem) -> Function:
    layout = jbs.Layout.from_mask(p.mask, p.block)
    return {
        "attention": attention,
        "matmul": lambda x, y: jbs.matmul(x, y, out_layout=layout),
        "linear": lambda x, weight, bias: x @ weight.T + bias,
        "to_sparse": lambda dense: jbs.to_sparse(dense, layout),
        "to_dense": jbs.to_dense,
        "transpose": jbs.transpose,
        "from_dense": lambda x: jbs.from_dense(jbs.to_dense(x), p.block, capacity=math.prod(layout.grid)).layout,
        "with_block": lambda x: x.layout.with_block(2 * p.block),
    }[name]


def results_of(name: str) -> dict[str, jax.Array]:
    """The value, and the gradient of each floating-point operand."""
    (p, given), operation = inputs(), OPERATIONS[name]
    fn = importlib.import_module(f"benchmarks.{FAMILY_OF[name]}.with_jax").function(name, p)
    arrays = {key: jnp.asarray(given[key]) for key in operation.operands}
    masks = {key: p.other if key == "y" else p.mask for key in arrays if is_sparse(key)}
    layouts = {key: jbs.Layout.from_mask(mask, p.block) for key, mask in masks.items()}

    def dense(floats: dict[str, jax.Array]) -> jax.Array:
        result = fn(*(jbs.to_sparse(x, layouts[key]) if key in layouts else x for key, x in (arrays | floats).items()))
        if isinstance(result, jbs.Layout):
            return result.to_mask()
        result = jbs.to_dense(result) if isinstance(result, jbs.BlockSparse) else result
        return jax.lax.collapse(result, 0, 2) if name == "split" else result

    @jax.jit
    def results(floats: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if not operation.gradient:
            return {"value": dense(floats)}
        value, pullback = jax.vjp(dense, floats)
        return {"value": value, **pullback(jnp.asarray(cotangent(value.shape)))[0]}

    return results({key: array for key, array in arrays.items() if array.dtype == jnp.float32})


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest, relative to the largest finite value. Other shapes and any NaN give infinity."""
    ours, theirs = ours.astype(float), theirs.astype(float)
    if ours.shape != theirs.shape or np.isnan(ours).any() or np.isnan(theirs).any():
        return np.inf
    differs = ours != theirs
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
    return float(np.abs(ours[differs] - theirs[differs]).max(initial=0) / scale)


def compare(name: str) -> None:
    def measure() -> dict[str, Any]:
        ours, theirs = results_of(name), np.load(channel.scratch() / f"blksprs-{name}.npz")
        return {"error": max(difference(np.asarray(array), theirs[key]) for key, array in ours.items())}

    channel.attempt(Record(name, JBS), measure, OPERATIONS[name].tolerance)
