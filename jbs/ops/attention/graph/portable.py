"""Launches the fused kernels of graph attention."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.derivative import summed_to
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.kernel import Mixed
from jbs.ops.attention.function_arguments import FunctionArguments, with_derivative
from jbs.ops.attention.graph.edges import StaticGraph, may_hide_edges
from jbs.ops.attention.problem import Problem, Shapes, Statistics, by_head, by_token
from jbs.ops.common import csr, csr_config
from jbs.ops.common.csr_config import CsrConfig
from jbs.ops.common.csr_launch import in_entries, in_rows, launch_tree, row_tree, shared_axes
from jbs.sparse import block_csr
from jbs_kernels.attention.graph.backward import graph_backward_kernel
from jbs_kernels.attention.graph.forward import graph_forward_kernel
from jbs_kernels.attention.specs import GraphCall

# The batch axes that lie inside a token's row.
_HEAD_AXES = 2


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    edges, batches = Operand(None, problem.layouts[0]), Batches(problem.batch, problem.batch)
    configs = _configs(problem, batches, edges, backward=False)
    out, out_rows = _result(batches, edges, problem.head_dim_v, problem.q.dtype)
    arguments, call = _arguments(problem, batches, edges, configs[0], results=(out_rows,))
    out, row_max, row_sum = launch_tree(
        graph_forward_kernel,
        (*arguments, edges.csr, edges.coordinates[0]),
        call,
        configs,
        Mixed(None, (out, problem.per_query, problem.per_query)),
        _partial_rows(problem.head_dim_v, 1, 1),
    ).fresh
    return out.reshape(problem.output.shape), row_max, row_sum


def backward(problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes) -> dict[str, Any]:
    """The kernel gives a gradient for each matrix of the batch, and XLA sums those that share their tokens."""
    edges, batches = Operand(None, problem.layouts[0]).T, Batches(batch, batch)
    configs, (key_heads, group) = _configs(problem, batches, edges, backward=True), problem.heads
    sums = {name: (*x.shape[:-4], key_heads, group if name == "q" else 1) for name, x in wanted.items()}
    dtypes = {name: problem.q.dtype if sums.get(name, batch) == batch else jnp.dtype("float32") for name in "qkv"}
    widths = problem.head_dim, problem.head_dim_v
    (dk, dk_rows), (dv, dv_rows) = map(_result, [batches] * 2, [edges] * 2, widths, (dtypes["k"], dtypes["v"]))

    # Numbers for each head lie side by side only if one program reads or writes them together.
    interleaved = _HEAD_AXES if configs[0].packed >= key_heads * group else 0
    lse, delta, residue = (x.mT for x in jax.lax.optimization_barrier(tuple(stats)[:3]))
    pairs, pair_rows = in_rows(jnp.concatenate(jnp.broadcast_arrays(lse, delta), -1), batches, interleaved)
    residue, residue_rows = in_rows(residue, batches, 0)
    blocks = jnp.empty((*batch, edges.pattern.capacity, *edges.pattern.block), jnp.float32)
    dproducts, dproduct_rows = in_entries(blocks, batches, interleaved) if "q" in wanted else (None, None)

    described = {"results": (dk_rows, dv_rows), "statistics": (pair_rows, residue_rows), "dproducts": dproduct_rows}
    arguments, call = _arguments(problem, batches, edges, configs[0], dout, **described)
    dproducts, results = launch_tree(
        graph_backward_kernel,
        (*arguments, (pairs, residue), edges.csr, edges.coordinates[0]),
        call,
        configs,
        Mixed(None if dproducts is None else _shape_of(dproducts), (dk, dv)),
        _partial_rows(*widths),
    )
    gradients = {name: jnp.moveaxis(x, -2 - _HEAD_AXES, -2) for name, x in zip("kv", results, strict=True)}
    if dproducts is not None:
        of_edges = Operand(jnp.moveaxis(dproducts, -2 - interleaved, -2).reshape(blocks.shape), edges.layout)
        keys, slots = problem.by_head[1], _column_positions(problem)
        gradients["q"] = csr.reduce_rows(
            of_edges, dtypes["q"], dense=keys, interleaved=_HEAD_AXES, slots=slots, skips_zeros=call.hides
        )
    return {name: by_token(summed_to(gradients[name], sums[name])).astype(x.dtype) for name, x in wanted.items()}


def _configs(problem: Problem, batches: Batches, edges: Operand, backward: bool) -> tuple[CsrConfig, CsrConfig]:
    shared = min(shared_axes(batches.joint, edges.layout_batch), _HEAD_AXES)
    heads = math.prod(problem.heads[_HEAD_AXES - shared :])
    head_dims = problem.head_dim, problem.head_dim_v
    return csr_config.for_attention(edges, head_dims, problem.q.dtype.itemsize, heads, backward)


def _result(batches: Batches, edges: Operand, width: int, dtype: Any) -> tuple[jax.ShapeDtypeStruct, Any]:
    """The shape and the description of an array with a vector for each head and each row of `edges`."""
    x, rows = in_rows(jnp.empty((*batches.joint, edges.shape[0], width), dtype), batches, _HEAD_AXES)
    return _shape_of(x), rows


def _shape_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _column_positions(problem: Problem) -> jax.Array:
    """Where each slot comes in the order of the keys."""
    if isinstance(problem, StaticGraph):
        return problem.column_positions[..., 0, :]
    slots = problem.layouts[0].tables.column_slots
    positions = jnp.broadcast_to(block_csr.arange_like(slots, slots.shape[-1]), slots.shape)
    return csr.scattered(positions[..., None, None], slots)[..., 0, 0]


def _partial_rows(*widths: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((width,), jnp.float32) for width in widths)


def _arguments(
    problem: Problem, batches: Batches, edges: Operand, config: CsrConfig, dout: jax.Array | None = None, **fields: Any
) -> tuple[tuple[Any, ...], GraphCall]:
    """The first arguments of both kernels, and a `GraphCall` that also has these `fields`."""
    heads = problem.by_head if dout is None else (*problem.by_head, by_head(dout, problem.heads))
    tokens, rows = zip(*(in_rows(x, batches, _HEAD_AXES) for x in heads), strict=True)
    score, factor = (problem.score, 1.0) if dout is None or problem.score is None else with_derivative(problem.score)
    arrays, functions = zip(*map(FunctionArguments(batches, problem.shape).of, (score, problem.dropout)), strict=True)
    call = GraphCall(
        tree=row_tree(edges, batches, config),
        tokens=rows,
        head_dims=tuple(x.shape[-1] for x in heads),
        scale=problem.scale,
        score=functions[0],
        hides=may_hide_edges(problem),
        gradient_scale=problem.scale * factor,
        dropout=functions[1],
        dropout_scale=1 / (1 - problem.dropout_rate),
        **fields,
    )
    return (tokens, arrays, batches.overflow(edges.layout)), call
