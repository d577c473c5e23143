"""Times jbs's operations along rows."""

import jax
import jax.numpy as jnp

import jbs
from benchmarks.harness.blockwise import with_jax as blockwise
from benchmarks.harness.blockwise.workloads import Problem
from benchmarks.harness.patterns import BATCH, SIZE, on_pattern, random_mask
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import blocks_of, masked, normal, record
from benchmarks.rowwise.workloads import EPSILON, OPERATIONS, SOFTMAX


def rms_norm(rows: jax.Array, gain: jax.Array) -> jax.Array:
    wide = rows.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPSILON) * gain).astype(rows.dtype)


def function(name: str, p: Problem) -> blockwise.Function:
    layout = jbs.Layout.from_mask(p.mask, p.block)
    functions = {
        "add_stored_dense": jbs.add_stored,
        "add_stored_bias": jbs.add_stored,
        "map_rows": lambda x, gain: jbs.map_rows(x, lambda rows: rms_norm(rows, gain)),
        "broadcast_add": lambda u, v: jbs.broadcast_add(u, v, layout),
        "broadcast_sub": lambda u, v: jbs.broadcast_sub(u, v, layout),
    }
    return functions.get(name) or getattr(jbs, name)


def time_operation(name: str, block: int) -> None:
    p = Problem.timed(block)
    read = {1: p.mask.mean()} if name == "add_stored_dense" else {}
    blockwise.record(name, OPERATIONS[name], p, function(name, p), read)


@jax.jit
def dense_softmax(scores: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = jax.nn.softmax(scores.astype(jnp.float32))
    return y.astype(g.dtype), (y * (g - (y * g).sum(-1, keepdims=True))).astype(g.dtype)


def softmax(block: int, density: float) -> None:
    mask = random_mask(block, density)
    dense, dense_g = (normal(seed, (BATCH, SIZE, SIZE)) for seed in (0, 1))
    x, g = (jbs.BlockSparse(blocks_of(array, mask), jbs.Layout.from_mask(mask, block)) for array in (dense, dense_g))
    y, dx = (blocks_of(array, mask) for array in dense_softmax(masked(dense, mask, -jnp.inf), dense_g))
    del dense, dense_g
    forward, backward = (on_pattern(name, block, density) for name in SOFTMAX)
    record(Record(forward, JBS, amount=2 * y.nbytes), jbs.softmax, (x,), y)
    record(Record(backward, JBS, amount=3 * y.nbytes), lambda f, g: f(g), (jax.vjp(jbs.softmax, x)[1], g), dx)
