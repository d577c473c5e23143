"""Products and attention layers on a list of edges, as a graph library for JAX writes them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

type Edges = tuple[jax.Array, jax.Array]  # each edge's row and column, sorted by row
type Wrap = Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]


def spmm(edges: Edges, values: jax.Array, x: jax.Array, is_sorted: bool = True) -> jax.Array:
    terms = x[edges[1]] * jnp.expand_dims(values, range(values.ndim, x.ndim))
    return jax.ops.segment_sum(terms, edges[0], len(x), indices_are_sorted=is_sorted)


def sddmm(edges: Edges, x: jax.Array, y: jax.Array) -> jax.Array:
    return (x[edges[0]] * y[edges[1]]).sum(-1)


def _of_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(indices_are_sorted=True)


def _row_sums(rows: jax.Array, x: jax.Array, nodes: int) -> jax.Array:
    """The sum of each edge's row. With its terms fused in, XLA's scatter takes over a second on the skewed graph."""
    return _of_rows(jax.ops.segment_sum(jax.lax.optimization_barrier(x), rows, nodes, indices_are_sorted=True), rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def softmax(rows: jax.Array, scores: jax.Array, nodes: int) -> jax.Array:
    """All the rows share one shift, which is less safe than `segment_max` and faster."""
    weights = jnp.exp(scores - scores.max())
    return weights / _row_sums(rows, weights, nodes)


def _softmax_forward(rows: jax.Array, scores: jax.Array, nodes: int) -> tuple[jax.Array, Any]:
    weights = softmax(rows, scores, nodes)
    return weights, (rows, weights)


def _softmax_backward(nodes: int, saved: Any, cotangent: jax.Array) -> tuple[None, jax.Array]:
    rows, weights = saved
    return None, weights * (cotangent - _row_sums(rows, weights * cotangent, nodes))


softmax.defvjp(_softmax_forward, _softmax_backward)


def _of_heads(x: jax.Array, index: jax.Array, is_sorted: bool = False) -> jax.Array:
    """`x[index]`. XLA gathers and scatters whole rows several times faster than `[heads, size]` slices."""
    return jax.lax.collapse(x, 1).at[index].get(indices_are_sorted=is_sorted).reshape(-1, *x.shape[1:])


def _scores(edges: Edges, q: jax.Array, k: jax.Array) -> jax.Array:
    return (_of_heads(q, edges[0], is_sorted=True) * _of_heads(k, edges[1])).sum(-1)


def _mixed(edges: Edges, weights: jax.Array, v: jax.Array) -> jax.Array:
    terms = jax.lax.collapse(_of_heads(v, edges[1]) * weights[..., None], 1)
    return jax.ops.segment_sum(terms, edges[0], len(v), indices_are_sorted=True).reshape(v.shape)


def gat(wrap: Wrap, edges: Edges, h: jax.Array, vectors: jax.Array) -> jax.Array:
    """`h` is `[nodes, heads, size]`, and `vectors` is `[2, heads, size]`."""
    of_rows, of_columns = ((h * vector).sum(-1) for vector in vectors)
    scores = jax.nn.leaky_relu(_of_rows(of_rows, edges[0]) + of_columns[edges[1]], 0.2)
    return wrap(_mixed)(edges, softmax(edges[0], scores, len(h)), h)


def attention(wrap: Wrap, edges: Edges, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = wrap(_scores)(edges, q, k) * q.shape[-1] ** -0.5
    return wrap(_mixed)(edges, softmax(edges[0], scores, len(q)), v)


# A checkpoint lets XLA fuse each gather of features into its user, where it would otherwise store them for each edge.
FORMS: dict[str, Wrap] = {"as written": lambda fn: fn, "checkpointed": jax.checkpoint}
