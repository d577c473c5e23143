"""SpMM, SDDMM and SpGEMM in plain JAX, as a loop that gathers, multiplies and scatter-adds chunks of panels.

The three matrices are named by their axes: "mk" is `a`, "kn" is `b` and "mn" is `out`. A work item multiplies a panel
of `a` by a panel of `b`, and adds the product to a panel of `out`. A panel has the size of a block along each axis that
a sparse matrix has, and spans the whole of any other axis.
"""

import dataclasses
import functools
import math
import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.core.operand import Operand, dense_result, has_small_blocks, joint_batch, sum_dtype
from jbs.ops.common import panels
from jbs.ops.common.einsum import einsum_float32
from jbs.ops.matmul import xla_slabs
from jbs.ops.matmul.xla_work_list import WorkItems, for_each_chunk
from jbs.ops.rowwise.xla import at_blocks, reduce_rows
from jbs.sparse import padding

# The number of elements in the panels of one chunk. It bounds the memory, yet is enough to share among a CPU's threads.
_CHUNK_ELEMENTS = 2**23


def matmul(
    a: Operand, b: Operand, out: Operand, precision: Precision, segment_sum: panels.SegmentSum | None = None
) -> jax.Array:
    """`a @ b`. Given a `segment_sum`, it adds with that and not with a scatter, whose order on a GPU is not fixed."""
    if has_small_blocks(a, b) and a.is_sparse != b.is_sparse and not out.is_sparse and out.shape[a.is_sparse] == 1:
        return _spmv(a, b, out) if a.is_sparse else _spmv(b.T, a.T, out).mT
    return xla_slabs.multiply(functools.partial(_by_panels, precision=precision, segment_sum=segment_sum), a, b, out)


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    return matmul(x, weight, out, precision) + bias


def narrowed(acc: jax.Array, out: Operand, a: Operand, b: Operand) -> jax.Array:
    """Sums in the result's dtype, and poisoned where a layout has overflowed."""
    return padding.poison(acc.astype(out.data.dtype), padding.overflow(out.data_batch, a.layout, b.layout, out.layout))


def _spmv(a: Operand, vector: Operand, out: Operand) -> jax.Array:
    """A sparse matrix times a column, as the row sums of its scaled entries. Those need no chunks."""
    dtype, dense = sum_dtype(a.data.dtype), vector.data if vector.transposed != a.transposed else vector.data.mT
    terms = a.data.astype(dtype) * at_blocks(Operand(dense), a.pattern).astype(dtype)
    sums = reduce_rows(dataclasses.replace(a, data=terms), dense_result(out.data_batch, (a.shape[0], 1), dtype), False)
    return narrowed(sums, out, a, vector)


def _by_panels(
    a: Operand, b: Operand, out: Operand, stacked: set[str], precision: Precision, segment_sum: panels.SegmentSum | None
) -> jax.Array:
    """`a @ b`. `stacked` names the dense matrices whose panels `panels.stack` is to make contiguous."""
    matrices = {"mk": a, "kn": b, "mn": out}
    sparse = sorted(
        (name for name, x in matrices.items() if x.is_sparse), key=lambda name: matrices[name].pattern.capacity
    )
    if not sparse:
        left, right = (x.data[..., None, :, :] for x in (a, b))
        return _multiply(left, right, a, b, out.data_batch, precision)[..., 0, :, :].astype(out.data.dtype)

    size = {"m": a.shape[0], "k": a.shape[1], "n": b.shape[1]}
    size |= {axis: block for name in sparse for axis, block in zip(name, matrices[name].block, strict=True)}
    rank, batch = len(out.data_batch), joint_batch(a, b, out)

    def stored_axes(name: str) -> str:
        return matrices[name].oriented(name)

    def panel(name: str) -> Pair:
        axes = stored_axes(name)
        return size[axes[0]], size[axes[1]]

    def locate(name: str, items: WorkItems) -> list[jax.Array]:
        """The starts of the items' panels in a matrix, along each of its axes in memory."""
        if name in sparse:
            return [items[name]]
        if name in stacked:
            return [items[stored_axes(name)[1]]]
        return [items[axis] * size[axis] if axis in items else jnp.zeros(1, jnp.int32) for axis in stored_axes(name)]

    def in_panels(name: str, data: jax.Array) -> jax.Array:
        data = data if name in sparse else panels.padded(data, panel(name))
        return panels.stack(data, panel(name)[1]) if name in stacked else data

    sources = {"mk": in_panels("mk", a.data), "kn": in_panels("kn", b.data)}

    def read(name: str, items: WorkItems) -> jax.Array:
        shape = (1, *panel(name)) if name in sparse or name in stacked else panel(name)
        values = panels.gather(sources[name], panels.corners(rank, *locate(name, items)), shape)
        if name in sparse and a.shape[1] % size["k"]:  # Only padding along K can reach the result's real entries.
            k_offsets = padding.with_rank(jnp.arange(size["k"], dtype=jnp.int32), rank + 2)
            inside = items["k"][..., None] * size["k"] + k_offsets < a.shape[1]
            values = jnp.where(
                jnp.expand_dims(inside, -1 if stored_axes(name)[0] == "k" else -2), values, np.zeros((), values.dtype)
            )
        return values

    per_item = math.prod(batch) * sum(math.prod(panel(name)) for name in matrices)
    capacity = matrices[sparse[0]].pattern.capacity
    chunk = math.ceil(capacity / math.ceil(capacity / max(_CHUNK_ELEMENTS // per_item, 1)))
    acc = in_panels("mn", panels.accumulator(out.data.shape, a.data, b.data, dtype=sum_dtype(a.data.dtype)))
    if segment_sum is not None:  # It passes over the whole result for each chunk.
        chunk = max(chunk, acc.size // math.prod(batch + panel("mn")))

    def step(items: WorkItems, acc: jax.Array) -> jax.Array:
        is_valid = functools.reduce(jnp.logical_and, (items[name] >= 0 for name in sparse))
        target = jnp.where(is_valid[..., None], panels.corners(rank, *locate("mn", items)), -1)
        # Where matrices of the batch add to the same panel of the result, the einsum itself sums them.
        kept = jnp.broadcast_shapes(out.data_batch, target.shape[:-2])
        products = _multiply(read("mk", items), read("kn", items), a, b, kept, precision)
        return panels.add(acc, target, products, segment_sum)

    acc = for_each_chunk({name: matrices[name] for name in sparse}, rank, chunk, step, acc)
    acc = panels.unstack(acc) if "mn" in stacked else acc
    acc = padding.clean(acc, out.pattern) if out.is_sparse else acc[..., : out.shape[0], : out.shape[1]]
    return narrowed(acc, out, a, b)


def _multiply(left: jax.Array, right: jax.Array, a: Operand, b: Operand, kept: Any, precision: Precision) -> jax.Array:
    """Multiplies `[..., chunk, :, :]` panels, summing over the batch axes where `kept` is 1."""
    rank, chunk = len(kept), left.shape[-3]
    names = string.ascii_uppercase[:rank]
    # XLA miscompiles some products with several batch axes, so those that all three matrices have join the chunk axis.
    shared_axes = [axis for axis in range(rank) if 1 not in (left.shape[axis], right.shape[axis], kept[axis])]
    others = [axis for axis in range(rank) if axis not in shared_axes]

    def arrange(x: jax.Array) -> tuple[jax.Array, str]:
        own_axes = [axis for axis in others if x.shape[axis] != 1]
        merged = math.prod(kept[axis] for axis in shared_axes) * chunk
        shape = (*(x.shape[axis] for axis in own_axes), merged, *x.shape[-2:])
        return x.transpose(*others, *shared_axes, rank, rank + 1, rank + 2).reshape(shape), "".join(
            names[i] for i in own_axes
        )

    (left, left_axes), (right, right_axes) = arrange(left), arrange(right)
    sizes = {axis: kept[axis] for axis in others if kept[axis] != 1 and names[axis] in left_axes + right_axes}
    formula = f"{left_axes}c{'km' if a.transposed else 'mk'},{right_axes}c{'nk' if b.transposed else 'kn'}"
    formula += f"->{''.join(names[axis] for axis in sizes)}cmn"
    if left.dtype in checks.FLOATS:
        product = einsum_float32(formula, left, right, precision)
    else:
        product = jnp.einsum(formula, *(x.astype(sum_dtype(x.dtype)) for x in (left, right)), precision=precision)
    tail = (chunk, *product.shape[-2:])
    product = product.reshape((*(sizes.get(axis, 1) for axis in others), *(kept[axis] for axis in shared_axes), *tail))
    return jnp.broadcast_to(jnp.moveaxis(product, range(rank), others + shared_axes), (*kept, *tail))
