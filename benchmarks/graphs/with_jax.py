"""Times jbs on graphs, beside plain JAX and BCOO."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

import jbs
from benchmarks.graphs import plain_jax, workloads
from benchmarks.graphs.workloads import (
    BAGS,
    DYNAMIC,
    IN_STEPS,
    LAYERS,
    SDDMM,
    SPMM,
    SPMV,
    SPMV_64,
    TRANSPOSED,
    WIDTH,
    graph,
)
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import normal, record, reference_jit

OURS: dict[str, Callable[..., jax.Array]] = {
    SPMM: jbs.matmul,
    TRANSPOSED: functools.partial(jbs.matmul, transpose_a=True),
    SDDMM: lambda a, x, y: jbs.matmul(x, y, transpose_b=True, out_layout=a.layout).blocks[:, 0, 0],
    SPMV: jbs.matmul,
    SPMV_64: jbs.matmul,
}
PLAIN: dict[str, Callable[..., jax.Array]] = {
    SPMM: plain_jax.spmm,
    TRANSPOSED: lambda edges, values, x: plain_jax.spmm(edges[::-1], values, x, is_sorted=False),
    SDDMM: lambda edges, _, x, y: plain_jax.sddmm(edges, x, y),
    SPMV: plain_jax.spmm,
    SPMV_64: plain_jax.spmm,
}


def _edges(matrix: Any) -> plain_jax.Edges:
    rows, columns = matrix.tocoo().coords
    return jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32)


def _static_and_dynamic(matrix: Any) -> dict[str, jbs.BlockSparse]:
    return {"": jbs.from_scipy(matrix), DYNAMIC: jbs.from_scipy(matrix, capacity=matrix.nnz)}


def _dense_operands(work: str, nodes: int) -> list[jax.Array]:
    shape, dtype = (nodes,) if work in (SPMV, SPMV_64) else (nodes, WIDTH), "float64" if work == SPMV_64 else "float32"
    return [normal(seed, shape, dtype) for seed in range(1 + (work == SDDMM))]


def products(name: str) -> None:
    matrix = graph(name)
    edges, ours = _edges(matrix), _static_and_dynamic(matrix)
    for work, fn in OURS.items():
        with jax.enable_x64(work == SPMV_64):
            dense, label = _dense_operands(work, matrix.shape[0]), Record(f"{name}, {work}", JBS)
            values = jnp.asarray(matrix.data, dense[0].dtype)
            expected = reference_jit(PLAIN[work])(edges, values, *dense)
            for form, a in ours.items():
                record(label._replace(form=form), fn, (a.astype(values.dtype), *dense), expected)
            label = label._replace(library="JAX")
            record(label, PLAIN[work], (edges, values, *dense), expected, autotuned=True)
        if work == TRANSPOSED:
            transpose = workloads.by_column(matrix)
            args = _edges(transpose), jnp.asarray(transpose.data), values, *dense
            label = label._replace(form="sorted by column")
            record(label, lambda edges, order, values, x: plain_jax.spmm(edges, values[order], x), args, expected)
        if work == SPMM:
            args = *dense, edges[1], jnp.asarray(matrix.indptr), values
            record(
                Record(f"{name}, {SPMM}", JBS, BAGS), lambda *x: jbs.embedding_bag(*x[:3], weights=x[3]), args, expected
            )


def gat(layout: jbs.Layout, h: jax.Array, vectors: jax.Array) -> jax.Array:
    """`h` is `[nodes, heads, size]`. The sum `a + b` is the dot product of `[a, 1]` and `[1, b]`."""
    a, b = ((h * vector).sum(-1) for vector in vectors)
    q, k = jnp.stack([a, jnp.ones_like(a)], -1), jnp.stack([jnp.ones_like(b), b], -1)
    return jbs.attention(q, k, h, layout, scale=1.0, score_mod=lambda score, *_: jax.nn.leaky_relu(score, 0.2))


def gat_in_steps(layout: jbs.Layout, h: jax.Array, vectors: jax.Array) -> jax.Array:
    """`h` is `[heads, nodes, size]`."""
    of_rows, of_columns = ((h * vector[:, None]).sum(-1) for vector in vectors)
    scores = jbs.broadcast_add(of_rows, of_columns, layout).map(lambda x: jax.nn.leaky_relu(x, 0.2))
    return jbs.softmax(scores) @ h


def _with_gradients(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(edges: Any, cotangent: jax.Array, *arrays: jax.Array) -> Any:
        result, pullback = jax.vjp(functools.partial(fn, edges), *arrays)
        return result, pullback(cotangent)

    return step


def layers(name: str) -> None:
    """Features are `[nodes, heads, size]`, but `gat_in_steps` has its heads first, as its products do."""
    matrix = graph(name)
    edges, layouts = _edges(matrix), {form: x.layout for form, x in _static_and_dynamic(matrix).items()}
    for work, heads in LAYERS.items():
        shape, is_gat = (matrix.shape[0], heads, WIDTH // heads), work.startswith("GAT")
        arrays = [normal(seed, shape, jnp.float32) for seed in range(2 if is_gat else 4)]
        arrays += [normal(4, (2, *shape[1:]), jnp.float32) / shape[-1] ** 0.5] * is_gat
        plain = plain_jax.gat if is_gat else plain_jax.attention
        forms = {form: _with_gradients(functools.partial(plain, wrap)) for form, wrap in plain_jax.FORMS.items()}
        expected = reference_jit(forms["checkpointed"])(edges, *arrays)
        ours = gat if is_gat else lambda layout, *qkv: jbs.attention(*qkv, layout)
        for form, own in layouts.items():
            record(Record(f"{name}, {work}", JBS, form), _with_gradients(ours), (own, *arrays), expected)
        if is_gat:
            (out, (dh, d_vectors)), own = expected, [x.swapaxes(0, 1) for x in arrays[:2]]
            given = (layouts[""], *own, arrays[2]), (out.swapaxes(0, 1), dh.swapaxes(0, 1), d_vectors)
            record(Record(f"{name}, {work}", JBS, IN_STEPS), _with_gradients(gat_in_steps), *given)
            del given, own
        for form, step in forms.items():
            record(Record(f"{name}, {work}", "JAX", form), step, (edges, *arrays), expected, autotuned=True)


def long_bags() -> None:
    height, length = sized((1_000_000, 500_000), (50, 300))
    table = normal(0, (height, WIDTH), jnp.float32)
    indices = jnp.asarray(np.random.default_rng(0).integers(height, size=(8, length), dtype=np.int32))
    plain, label = lambda table, indices: table[indices].sum(1), Record(workloads.LONG_BAGS, JBS)
    expected = reference_jit(plain)(table, indices)
    record(label, jbs.embedding_bag, (table, indices.ravel(), jnp.arange(9) * length), expected)
    record(label._replace(library="JAX"), plain, (table, indices), expected, autotuned=True)


def on_cpu() -> None:
    """BCOO stores the features of every edge, so the larger graphs are multiplied only by a vector."""
    contracted = (((1,), (1,)), ((), ()))
    peers: dict[str, Callable[..., jax.Array]] = {
        SPMM: lambda a, x: a @ x,
        TRANSPOSED: lambda a, x: a.T @ x,
        SDDMM: lambda a, x, y: sparse.bcoo_dot_general_sampled(x, y, a.indices, dimension_numbers=contracted),
        SPMV: lambda a, x: a @ x,
    }
    for name in workloads.GRAPHS:
        matrix = graph(name)
        ours, theirs = jbs.from_scipy(matrix), sparse.BCOO.from_scipy_sparse(matrix)
        theirs = sparse.BCOO(
            (theirs.data, theirs.indices), shape=theirs.shape, indices_sorted=True, unique_indices=True
        )
        for work in peers if name == "uniform" else [SPMV]:
            dense, label = _dense_operands(work, matrix.shape[0]), Record(f"{name}, {work}, {workloads.ON_CPU}", JBS)
            expected = jax.jit(peers[work])(theirs, *dense)
            record(label, OURS[work], (ours, *dense), expected)
            record(label._replace(library="BCOO"), peers[work], (theirs, *dense), expected)
