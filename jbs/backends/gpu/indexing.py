"""Launches gathers and scatters. `axis` counts from the end of the dense shape."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs import checks, padding, patterns
from jbs.backends.directory import directory, without
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.dtypes import for_any_dtype
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand, joint_batch, sum_dtype
from jbs.checks import Shape
from jbs_kernels.indexing import gather_kernel, scatter_batch_kernel, scatter_rows_kernel
from jbs_kernels.specs import Aim


def along_rows(axis: int, *operands: Operand) -> list[Operand]:
    """The operands, transposed if `axis` is that of their columns."""
    return [x.T if axis == -2 else x for x in operands]


def aimed_at(far: Operand, axis: int, batches: Batches) -> dict[str, Any]:
    """The kernels' `FAR` and `AIM`."""
    along = len(far.data_batch) + axis + 2 if axis < -2 else None

    def stride(batch: Shape) -> int:
        return 0 if along is None or batch[along] == 1 else math.prod(batch[along + 1 :])

    size = far.shape[1] if along is None else far.data_batch[along]
    ways = [(batches.map_to(batch, along), stride(batch)) for batch in (far.data_batch, far.layout_batch)]
    checks.count("the number of blocks in the array aimed at", math.prod(far.data.shape[:-2]))
    own = Batches(far.layout_batch, far.layout_batch)
    tables_only = own.describe(dataclasses.replace(far, data=None))
    matrix = dataclasses.replace(tables_only, wide=math.prod(far.data.shape) > checks.MAX_EXTENT)
    return {"FAR": matrix, "AIM": Aim(size, along is not None, *ways[0], *ways[1])}


@for_any_dtype
def gather(x: Operand, fill: Operand, out: Operand, *, index: Operand, axis: int, flags: jax.Array | None) -> jax.Array:
    x, index, out = along_rows(axis, x, index, out)
    joint = np.broadcast_shapes(without(joint_batch(x), axis), joint_batch(index, out))
    batches, tiles = Batches(joint, out.data_batch), tiling.for_gather(out, axis)
    per_block = math.prod(out.block) // (tiles.rows * tiles.columns)
    return launch(
        gather_kernel,
        x.data,
        directory(x),
        index.data,
        out.coordinates,
        out.lines[2] if out.transposed else None,
        fill.data,
        None if flags is None else jnp.broadcast_to(flags, out.data_batch),
        out=out.data,
        programs=batches.matrices * -(-out.pattern.capacity // tiles.depth) * per_block,
        tiles=tiles,
        INDEX=batches.describe(index),
        OUT=batches.describe(out),
        SCHEDULE=batches.schedule(without(x.data_batch, axis)),
        **aimed_at(x, axis, batches),
    )


def scatter_batches(x: Operand, index: Operand, out: Operand, axis: int) -> Batches:
    """Numbers the matrices so that those whose entries can meet are the terms of one result."""
    result = without(out.data_batch, axis)
    return Batches(np.broadcast_shapes(joint_batch(x, index), result), result)


def scatter(x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None) -> jax.Array:
    x, index, out = along_rows(axis, x, index, out)
    batches, tiles = scatter_batches(x, index, out, axis), tiling.for_scatter(axis)
    shared = {"X": batches.describe(x), "INDEX": batches.describe(index), **aimed_at(out, axis, batches)}
    shared |= {"TERMS": batches.summed, "ADDS": adds, "tiles": tiles}
    shared["out"] = jnp.zeros(out.data.shape, sum_dtype(out.data.dtype) if adds else out.data.dtype)
    if axis >= -2:
        programs = batches.matrices * -(-x.shape[0] // tiles.rows)
        blocks = launch(scatter_rows_kernel, x.data, index.data, x.lines, directory(out), programs=programs, **shared)
    else:
        union = _union(x, batches)
        programs = batches.matrices * union.pattern.capacity * math.prod(x.block) // tiles.columns
        lookups = directory(x), union.coordinates, directory(out)
        shared["UNION"] = batches.describe(union)
        blocks = launch(scatter_batch_kernel, x.data, index.data, *lookups, programs=programs, **shared)
    return padding.poison(blocks.astype(out.data.dtype), flags)


def _union(x: Operand, batches: Batches) -> Operand:
    """The blocks that any term of a result stores."""
    layout = x.pattern
    axes = [axis for axis, size in enumerate(layout.batch_shape) if size > batches.result[axis]]
    if axes:
        layout = layout.rebuilt(*patterns.overlaid(layout.tables, axes), layout.shape, layout.block, np.int32(0))
    return Operand(None, layout)
