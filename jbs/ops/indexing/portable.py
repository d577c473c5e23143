"""Launches the Triton gather and scatter kernels. `axis` counts from the end of the dense shape."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import backends, device, inspection
from jbs.core.operand import Operand, joint_batch, slot_map, sparse_result, sum_dtype, without_axis
from jbs.launch.describe import Batches
from jbs.launch.dtypes import for_any_dtype
from jbs.launch.kernel import Mixed, launch
from jbs.ops.convert.portable import transpose
from jbs.ops.indexing import config as configs
from jbs.ops.indexing.config import WindowScatterConfig
from jbs.sparse import padding, patterns
from jbs.sparse.layout import Layout
from jbs_kernels.indexing.gather_scatter import gather_kernel, scatter_batch_kernel, scatter_rows_kernel
from jbs_kernels.indexing.scatter_window import scatter_window_kernel
from jbs_kernels.indexing.specs import IndexedAxis


def _oriented(axis: int, *operands: Operand) -> list[Operand]:
    """The operands, transposed if `axis` is -2, so that the kernels always index within a row."""
    return [x.T if axis == -2 else x for x in operands]


def _target_constants(target: Operand, axis: int, batches: Batches) -> dict[str, Any]:
    """The kernels' constants `TARGET` and `AXIS`, which describe the array that the indices point into."""
    batch_axis = len(target.data_batch) + axis + 2 if axis < -2 else None

    def stride(batch: Shape) -> int:
        return 0 if batch_axis is None or batch[batch_axis] == 1 else math.prod(batch[batch_axis + 1 :])

    size = target.shape[1] if batch_axis is None else target.data_batch[batch_axis]
    maps_and_strides = [
        (batches.map_to(batch, batch_axis), stride(batch)) for batch in (target.data_batch, target.layout_batch)
    ]
    checks.count("the number of blocks in the array aimed at", math.prod(target.data.shape[:-2]))
    layout_batches = Batches(target.layout_batch, target.layout_batch)
    layout_only = layout_batches.describe(dataclasses.replace(target, data=None))
    matrix = dataclasses.replace(layout_only, wide=math.prod(target.data.shape) > checks.MAX_EXTENT)
    return {
        "TARGET": matrix,
        "AXIS": IndexedAxis(size, batch_axis is not None, *maps_and_strides[0], *maps_and_strides[1]),
    }


@for_any_dtype
def gather(x: Operand, fill: Operand, out: Operand, *, index: Operand, axis: int, flags: jax.Array | None) -> jax.Array:
    x, index, out = _oriented(axis, x, index, out)
    joint = np.broadcast_shapes(without_axis(joint_batch(x), axis), joint_batch(index, out))
    batches, config = Batches(joint, out.data_batch), configs.for_gather(out, axis)
    per_block = math.prod(out.block) // (config.block_m * config.block_n)
    return launch(
        gather_kernel,
        x.data,
        slot_map(x),
        index.data,
        out.coordinates,
        out.csr[2] if out.transposed else None,
        fill.data,
        None if flags is None else jnp.broadcast_to(flags, out.data_batch),
        out=out.data,
        programs=batches.matrices * -(-out.pattern.capacity // config.block_slots) * per_block,
        config=config,
        INDEX=batches.describe(index),
        OUT=batches.describe(out),
        SCHEDULE=batches.schedule(without_axis(x.data_batch, axis)),
        **_target_constants(x, axis, batches),
    )


def _scatter_batches(x: Operand, index: Operand, out: Operand, axis: int) -> Batches:
    """Orders the batch so that the matrices whose entries can collide have consecutive batch indices."""
    result = without_axis(out.data_batch, axis)
    return Batches(np.broadcast_shapes(joint_batch(x, index), result), result)


def _scatter_serial(
    x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None
) -> jax.Array:
    """Scatters straight into global memory, with one thread for each scatter line."""
    x, index, out = _oriented(axis, x, index, out)
    batches, config = _scatter_batches(x, index, out, axis), configs.for_scatter(axis)
    options = {"X": batches.describe(x), "INDEX": batches.describe(index), **_target_constants(out, axis, batches)}
    options |= {"SUMMED": batches.summed, "ADDS": adds, "config": config}
    options["out"] = jnp.zeros(out.data.shape, sum_dtype(out.data.dtype) if adds else out.data.dtype)
    if axis >= -2:
        programs = batches.matrices * -(-x.shape[0] // config.block_lines)
        blocks = launch(scatter_rows_kernel, x.data, index.data, x.csr, slot_map(out), programs=programs, **options)
    else:
        union = _union(x, batches)
        programs = batches.matrices * union.pattern.capacity * math.prod(x.block) // config.block_lines
        lookups = slot_map(x), union.coordinates, slot_map(out)
        options["UNION"] = batches.describe(union)
        blocks = launch(scatter_batch_kernel, x.data, index.data, *lookups, programs=programs, **options)
    return padding.poison(blocks.astype(out.data.dtype), flags)


def _union(x: Operand, batches: Batches) -> Operand:
    """The layout of the blocks that are stored by any of the matrices whose entries can collide."""
    layout = x.pattern
    axes = [axis for axis, size in enumerate(layout.batch_shape) if size > batches.result[axis]]
    if axes:
        layout = layout.rebuilt(*patterns.overlaid(layout.tables, axes), layout.shape, layout.block, np.int32(0))
    return Operand(None, layout)


@for_any_dtype
def scatter(x: Operand, out: Operand, *, index: Operand, axis: int, adds: bool, flags: jax.Array | None) -> jax.Array:
    serial = functools.partial(_scatter_serial, x, out, index=index, axis=axis, adds=adds, flags=flags)
    if axis < -2 or backends.is_interpreted():  # The interpreter cannot run the window kernel's PTX.
        return serial()
    config = configs.for_window_scatter(out.T if axis == -2 else out, device.target())
    if isinstance(config, str):
        inspection.refuse(f"a scatter along axis {axis}", config)
        return serial()
    if axis == -1:
        return padding.poison(_scatter_in_windows(x, index, out, adds, config), flags)
    # A column is strided in memory, so three transposes cost less than reading it in place.
    x_layout_t, out_t = x.pattern.T, sparse_result(out.data_batch, out.pattern.T, out.data.dtype)
    blocks = _scatter_in_windows(_transposed(x, x_layout_t), _transposed(index, x_layout_t), out_t, adds, config)
    return padding.poison(transpose(Operand(blocks, out_t.layout), out), flags)


def _transposed(x: Operand, layout: Layout) -> Operand:
    return Operand(transpose(x, sparse_result(joint_batch(x), layout, x.data.dtype)), layout)


def _scatter_in_windows(x: Operand, index: Operand, out: Operand, adds: bool, config: WindowScatterConfig) -> jax.Array:
    batches = _scatter_batches(x, index, out, -1)
    work = checks.count("the number of rows to scatter", batches.matrices * x.shape[0] * config.num_splits)
    programs = min(work, config.scratch_windows or work)
    scratch = jax.ShapeDtypeStruct((1 if config.is_shared else programs * config.window,), jnp.int32)
    is_padded = padding.has_padding(out.pattern)
    return launch(
        scatter_window_kernel,
        x.data,
        index.data,
        x.csr,
        out.csr,
        slot_map(out),
        out=Mixed(jnp.zeros(out.data.shape, out.data.dtype), scratch) if is_padded else (out.data, scratch),
        programs=programs,
        config=config,
        X=batches.describe(x),
        INDEX=batches.describe(index),
        OUT=batches.describe(out),
        WORK=work,
        SUMMED=batches.summed,
        ADDS=adds,
    )[0]
