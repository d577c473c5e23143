"""Times one of jbs's operations, jitted, on static layouts."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness import channel, timing
from benchmarks.harness.blockwise.workloads import Operation, Problem, axis_of, is_sparse, work_of
from benchmarks.harness.results import JBS, Record

type Function = Callable[..., Any]


@functools.partial(jax.jit, static_argnums=0)
def _values(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(jax.random.key(0), shape, jnp.bfloat16, -1, 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _indices(shape: tuple[int, ...], across_batch: bool, choices: jax.Array, counts: jax.Array) -> jax.Array:
    bits = (jax.random.bits(jax.random.key(1), shape) >> 1).astype(jnp.int32)
    if across_batch:
        return bits % shape[0]
    picks = bits // shape[-1] % counts[:, None, None]
    return choices[jnp.arange(shape[1])[:, None, None], picks] * shape[-1] + bits % shape[-1]


def _operand(key: str, p: Problem) -> Any:
    """A random operand made on the device. Indices point at stored entries."""
    layout = jbs.Layout.from_mask(p.mask, p.block)
    stored = (p.batch, layout.capacity, p.block, p.block)
    if key == "counts":
        return jbs.BlockSparse((100 * _values(stored)).astype(jnp.int32), layout)
    if axis := axis_of(key):
        return jbs.BlockSparse(_indices(stored, axis == -3, *p.choices(axis)), layout)
    return jbs.BlockSparse(_values(stored), layout) if is_sparse(key) else _values(p.dense_shape(key))


def _stored_bytes(x: Any) -> int:
    """Without padding. A layout counts as nothing."""
    if isinstance(x, jbs.BlockSparse):
        return int(np.broadcast_to(x.layout.nnz, x.shape[:-2]).sum()) * math.prod(x.layout.block) * x.dtype.itemsize
    return 0 if isinstance(x, jbs.Layout) else x.nbytes


def _measure(fn: Function, args: list[Any], read: Mapping[int, float]) -> dict[str, Any]:
    program = jax.jit(fn).lower(*args).compile()
    moved = sum(_stored_bytes(x) * read.get(position, 1) for position, x in enumerate(args))
    moved += _stored_bytes(jax.block_until_ready(program(*args)))
    return {"amount": round(moved), "seconds": timing.frugal_seconds(lambda: program(*args), jax.block_until_ready)}


@functools.cache
def _record_copy(block: int) -> None:
    """Each process times a copy too. If those times differ, the tables say that the GPU was disturbed."""
    label = Record(COPY, "JAX", f"blocks of {block}")
    channel.attempt(label, lambda: _measure(jnp.copy, [_operand("x", Problem.timed(block)).blocks], {}))


def record(name: str, operation: Operation, p: Problem, fn: Function, read: Mapping[int, float] | None = None) -> None:
    """`read` gives the share that must be read of each operand that need not be read whole, by its position."""
    _record_copy(p.block)
    label = Record(work_of(name, p.block), JBS)
    channel.attempt(label, lambda: _measure(fn, [_operand(key, p) for key in operation.operands], read or {}))
