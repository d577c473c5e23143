"""Graph attention as separate operations: SDDMM, softmax and SpMM, with the score function in plain JAX between them.

This stores a few numbers for each edge and head, and JAX can differentiate it in any way.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.expressions.gather import gather
from jbs.expressions.program import Function, Node, Program, evaluate
from jbs.expressions.tiles import index_of
from jbs.ops.attention.graph.edges import may_hide_edges
from jbs.ops.attention.problem import Problem, Shapes, Statistics, by_token
from jbs.ops.matmul.operations import Matmul
from jbs.ops.rearrange.api import relayout
from jbs.ops.rowwise.operations import RowMax, Softmax, broadcast_to_blocks, row_sums
from jbs.sparse import padding
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout


def attend(backend: backends.Choice, problem: Problem, needs_lse: bool = True) -> tuple[jax.Array, Any]:
    """The output and, if it is needed, the log-sum-exp, for a problem that is `on_edges`."""
    (edges,), (q, k, v) = problem.rule.layouts, problem.by_head
    hides = may_hide_edges(problem)
    sddmm = Matmul(backend, jnp.dtype(jnp.float32), problem.precision, interleaved=2, skips_zeros=hides)
    scores = apply(sddmm, Operand(q), Operand(k).T, Operand(None, edges))
    if problem.score is not None:
        score = functools.partial(_on_edges, backend, problem.score, edges)
        if hides:  # A hidden edge is cut off on both sides of the function, so that no gradient crosses it.
            is_hidden = score(scores) == -jnp.inf
            scores = jnp.where(is_hidden, -jnp.inf, score(jnp.where(is_hidden, 0, scores)))
        else:
            scores = score(scores)
    scores = jnp.broadcast_to(scores * problem.scale, (*problem.batch, edges.capacity, *edges.block))

    if problem.sinks is None:
        weights = apply(Softmax(backend, False), Operand(scores, edges))
        lse = _with_lse(backend, Operand(scores, edges), None)[1] if needs_lse else None
    else:
        weights, lse = _with_lse(backend, Operand(scores, edges), problem.sinks)
    if hides:
        weights = jnp.where(scores == -jnp.inf, 0, weights)
    if problem.dropout is not None:
        is_kept = _on_edges(backend, problem.dropout, edges, scores)
        weights = jnp.where(is_kept, weights / (1 - problem.dropout_rate), 0)
    spmm = Matmul(backend, v.dtype, problem.precision, interleaved=2, skips_zeros=hides)
    return by_token(apply(spmm, Operand(weights.astype(v.dtype), edges), Operand(v), Operand(None))), lse


def _attend_with_lse(backend: backends.Choice, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """For a problem without sinks. With one that adds nothing, the weights and the log-sum-exp share one softmax."""
    return attend(backend, dataclasses.replace(problem, sinks=jnp.full((1, 1), -jnp.inf, jnp.float32)))


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    out, lse = _attend_with_lse("xla", problem)
    return out, lse, jnp.ones_like(lse)


def backward(problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes) -> dict[str, Any]:
    return gradients("xla", problem, dout, stats, batch, wanted)


def gradients(
    backend: backends.Choice, problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, Any]:
    """Runs `attend` again, and differentiates it."""

    def attended(tokens: dict[str, Any]) -> list[jax.Array]:
        results = _attend_with_lse(backend, dataclasses.replace(problem, **tokens))
        return [jnp.broadcast_to(x, shape) for x, shape in zip(results, shapes, strict=True)]

    shapes = (*batch[:-2], 1, 1, *dout.shape[-2:]), batch + stats.dlse.shape[-2:]
    tokens = {name: jnp.broadcast_to(problem.differentiable[name], x.shape) for name, x in wanted.items()}
    return jax.vjp(attended, tokens)[1]([*map(jnp.broadcast_to, (dout, stats.dlse), shapes)])[0]


def _on_edges(backend: backends.Choice, function: Function, edges: Layout, products: jax.Array) -> jax.Array:
    """A bound function at each stored entry. Every array is read in a way whose gradient sums in a fixed order."""
    loaded, tables = {}, {}
    for node, array in zip(function.program.reads, function.arrays, strict=True):
        if isinstance(array, Operand):
            is_aligned = array.layout == edges
            blocks = array.data if is_aligned else relayout(BlockSparse(array.data, array.pattern), edges).blocks
            loaded[node.value] = padding.clean(blocks, edges)
        elif node.op == "load":
            loaded[node.value] = broadcast_to_blocks(backend, array.astype(node.dtype), edges)
        else:
            tables[node.value] = array.astype(node.dtype)
    return _evaluated(products, loaded, tables, edges.sealed(), function.program)


@batched(3, 3, 2, 1, gives=3)
def _evaluated(
    products: jax.Array, loaded: dict[int, jax.Array], tables: dict[int, jax.Array], edges: Layout, program: Program
) -> jax.Array:
    rows, columns = padding.positions(edges, products.ndim)

    def leaf(node: Node, *place: jax.Array) -> jax.Array:
        if node.value is None:
            return {"product": products, "row": rows, "column": columns, "distance": rows - columns}[node.op]
        if node.value in loaded:
            return loaded[node.value]
        table = tables[node.value]
        index = index_of(node, table.shape, rows, columns, edges.shape[1], *place)[1]
        index = jnp.broadcast_to(index, np.broadcast_shapes(index.shape, rows.shape, columns.shape))
        values = gather(table[..., 0, :], jnp.clip(jax.lax.collapse(index, -3), 0, table.shape[-1] - 1))
        return padding.clean(values.reshape(values.shape[:-1] + index.shape[-3:]), edges)

    with jax.numpy_rank_promotion("allow"):
        return padding.with_rank(evaluate(program, leaf)[0], products.ndim)


def _with_lse(backend: backends.Choice, scores: Operand, sinks: jax.Array | None) -> tuple[Any, Any]:
    """The weights and the `[..., 1, T]` log-sum-exp, with any sinks in the denominator."""
    edges = scores.pattern
    extra = jnp.float32(-jnp.inf) if sinks is None else padding.with_rank(sinks, scores.data.ndim - 1)
    row_max = apply(RowMax(backend), Operand(jax.lax.stop_gradient(scores.data), edges))
    row_max = jax.lax.stop_gradient(jnp.maximum(row_max, extra))
    shifts = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(padding.clean(scores.data, edges) - broadcast_to_blocks(backend, shifts, edges))
    row_sum = row_sums(backend, Operand(weights, edges)) + jnp.exp(extra - shifts)
    divisor = jnp.where(row_sum == 0, 1, row_sum)
    lse = jnp.where(row_sum == 0, -jnp.inf, shifts + jnp.log(divisor))
    return weights * broadcast_to_blocks(backend, 1 / divisor, edges), lse.mT
