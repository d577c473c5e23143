"""The process that runs jbs. Every operation is jitted, on static layouts."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.operations import catalog, worker
from benchmarks.operations.catalog import BUILDS, COPY, EPSILON, OPERATIONS, Problem, axis_of, is_sparse, stem_of

DTYPE = jnp.bfloat16


def rms_norm(rows: jax.Array, gain: jax.Array) -> jax.Array:
    wide = rows.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPSILON) * gain).astype(rows.dtype)


def function(name: str, p: Problem) -> Callable[..., Any]:
    layout, other = (jbs.Layout.from_mask(mask, p.block) for mask in (p.mask, p.other))
    axis, cells = axis_of(name), math.prod(layout.grid)
    finer, coarser = layout.with_block(p.block // 2), layout.with_block(p.block * 2)
    pairs = layout.reshape_batch((p.batch // 2, 2)) if layout.batch_shape else layout
    # Along the batch, the number of matrices to scatter into is that of the layout.
    batched = axis == -3 and name.startswith("scatter")
    target = jbs.Layout.from_mask(np.broadcast_to(p.mask, (p.batch, *layout.grid)), p.block) if batched else layout
    if name == "scatter_wide_columns":
        target = layout.with_capacity(layout.capacity)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
        return jbs.attention(q[:, :, None], k[:, :, None], v[:, :, None], visible[:, None])[:, :, 0]

    functions = {
        "attention": attention,
        "matmul": lambda x, y: jbs.matmul(x, y, out_layout=layout),
        "linear": lambda x, weight, bias: x @ weight.T + bias,
        "to_sparse": lambda dense: jbs.to_sparse(dense, layout),
        "from_dense": lambda x: jbs.from_dense(jbs.to_dense(x), p.block, capacity=cells).layout,
        "with_block": lambda x: x.layout.with_block(2 * p.block),
        "add_stored_dense": jbs.add_stored,
        "add_stored_bias": jbs.add_stored,
        "map_rows": lambda x, gain: jbs.map_rows(x, lambda rows: rms_norm(rows, gain)),
        "broadcast_add": lambda u, v: jbs.broadcast_add(u, v, layout),
        "broadcast_sub": lambda u, v: jbs.broadcast_sub(u, v, layout),
        "gather": lambda x, index: jbs.gather(x, index, axis),
        "scatter_sum": lambda x, index: jbs.scatter(x, index, axis, target, reduce="sum"),
        "scatter_set": lambda x, index: jbs.scatter(x, index, axis, target, reduce="set"),
        "from_targets": lambda index: jbs.layouts.from_targets(
            index, axis, p.shape, capacity=cells if layout.batch_shape else layout.capacity
        ),
        "tile": lambda x: jbs.tile(x, (2, 1, 1) if axis == -3 else (1, 1, 2)),
        "repeat": lambda x: jbs.repeat(x, 2, axis),
        "split": lambda x: jbs.split(x, 2),
        "merge": lambda x: jbs.merge(jbs.BlockSparse(x.blocks.reshape(-1, 2, *x.blocks.shape[1:]), pairs)),
        "relayout_finer": lambda x: jbs.relayout(x, finer),
        "relayout_coarser": lambda x: jbs.relayout(x, coarser),
        "relayout_pattern": lambda x: jbs.relayout(x, other),
    }
    return functions.get(name) or functions.get(stem_of(name)) or getattr(jbs, name)


def parity(folder: Path, name: str, block: int) -> worker.Answer:
    (p, inputs), operation = worker.load(folder, block), OPERATIONS[name]
    fn, arrays = function(name, p), {key: jnp.asarray(inputs[key]) for key in operation.operands}
    floats = {key: array for key, array in arrays.items() if array.dtype == jnp.float32}
    layouts = {key: jbs.Layout.from_mask(p.other if key == "y" else p.mask, block) for key in arrays if is_sparse(key)}

    def dense(floats: dict[str, jax.Array]) -> jax.Array:
        given = arrays | floats
        result = fn(*(jbs.to_sparse(x, layouts[key]) if key in layouts else x for key, x in given.items()))
        if isinstance(result, jbs.Layout):
            return result.to_mask()
        result = jbs.to_dense(result) if isinstance(result, jbs.BlockSparse) else result
        return jax.lax.collapse(result, 0, 2) if name == "split" else result

    @jax.jit
    def results(floats: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if not operation.gradient:
            return {"value": dense(floats)}
        value, pullback = jax.vjp(dense, floats)
        return {"value": value, **pullback(jnp.asarray(catalog.cotangent(value.shape)))[0]}

    np.savez(folder / f"jbs-{name}.npz", **results(floats))
    return {}


@functools.partial(jax.jit, static_argnums=0)
def values(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(jax.random.key(0), shape, DTYPE, -1, 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def indices(shape: tuple[int, ...], across_batch: bool, choices: jax.Array, counts: jax.Array) -> jax.Array:
    bits = (jax.random.bits(jax.random.key(1), shape) >> 1).astype(jnp.int32)
    if across_batch:
        return bits % shape[0]
    picks = bits // shape[-1] % counts[:, None, None]
    return choices[jnp.arange(shape[1])[:, None, None], picks] * shape[-1] + bits % shape[-1]


def operands(name: str, p: Problem) -> list[Any]:
    """Random operands made on the device, whose indices point at stored entries."""
    layout = jbs.Layout.from_mask(p.mask, p.block)
    stored = (p.batch, layout.capacity, p.block, p.block)

    def operand(key: str) -> Any:
        if key == "counts":
            return jbs.BlockSparse((100 * values(stored)).astype(jnp.int32), layout)
        if axis := axis_of(key):
            return jbs.BlockSparse(indices(stored, axis == -3, *p.choices(axis)), layout)
        return jbs.BlockSparse(values(stored), layout) if is_sparse(key) else values(p.dense_shape(key))

    return [values(stored)] if name == COPY else [operand(key) for key in OPERATIONS[name].operands]


def stored_bytes(x: Any) -> int:
    """Without padding. A layout counts as nothing."""
    if isinstance(x, jbs.BlockSparse):
        return int(np.broadcast_to(x.layout.nnz, x.shape[:-2]).sum()) * math.prod(x.layout.block) * x.dtype.itemsize
    return 0 if isinstance(x, jbs.Layout) else x.nbytes


def least_bytes(name: str, p: Problem, args: list[Any], result: Any) -> float:
    """What has to be read and written."""
    read = [float(stored_bytes(x)) for x in args]
    if name == "add_stored_dense":
        read[1] *= p.mask.mean()
    if name == "relayout_pattern":
        read[0] *= (p.mask & p.other).sum() / p.mask.sum()
    return float(sum(read) + stored_bytes(result))


def build_seconds(name: str, size: int) -> float:
    """The first build of a static layout, which at full size stores 2^20 blocks or a few more."""
    grid = size // 4
    shape, mask, key = (16 * grid, 16 * grid), np.random.default_rng(0).random((grid, grid)) < 0.251, jax.random.key(0)
    builds = {
        "layout_from_mask": lambda: jbs.Layout.from_mask(mask, 16),
        "layout_banded": lambda: jbs.layouts.banded(shape, 16, grid * 9 // 67, grid * 9 // 67),
        "layout_random": lambda: jbs.layouts.random(key, shape, 16, 0.25),
    }
    start = time.perf_counter()
    builds[name]()
    return time.perf_counter() - start


class Timer:
    """Compiles a case's operations side by side, then times them one by one."""

    def __init__(self, jobs: list[str], size: int, batch: int | None) -> None:
        self.jobs, self.size, self.batch = list(map(worker.parsed, jobs)), size, batch
        self.programs: dict[tuple[str, int], Future[Any]] = {}

    def compile(self, block: int) -> None:
        with ThreadPoolExecutor(8) as pool:
            for name in (name for name, own in self.jobs if own == block):
                p = Problem.timed(name, block, self.size, self.batch)
                try:
                    args = jax.eval_shape(functools.partial(operands, name, p))
                    lowered = jax.jit(jnp.copy if name == COPY else function(name, p)).lower(*args)
                    self.programs[name, p.block] = pool.submit(lowered.compile)
                except Exception as error:  # It is raised again in this operation's turn.
                    self.programs[name, p.block] = Future()
                    self.programs[name, p.block].set_exception(error)

    def __call__(self, name: str, block: int) -> worker.Answer:
        if name in BUILDS:
            return {"seconds": build_seconds(name, self.size)}
        p = Problem.timed(name, block, self.size, self.batch)
        if (name, block) not in self.programs:
            self.compile(block)
        program, args = self.programs.pop((name, block)).result(), jax.block_until_ready(operands(name, p))
        return {
            "bytes": least_bytes(name, p, args, program(*args)),
            "seconds": worker.seconds_of(lambda: program(*args), jax.block_until_ready),
            "device": jax.devices()[0].device_kind,
        }


def main() -> None:
    args = worker.arguments()
    do = functools.partial(parity, args.folder) if args.mode == "parity" else Timer(args.jobs, args.size, args.batch)
    worker.serve(args.jobs, do)


if __name__ == "__main__":
    main()
