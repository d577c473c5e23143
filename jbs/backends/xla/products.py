"""Matrix products in plain JAX, as a loop over bounded chunks of panel products.

A product ties three matrices together over the axes m, k and n: `a[m, k]`, `b[k, n]`, `out[m, n]`.
An item of work multiplies a panel of `a` by one of `b`, and adds it to one of `out`. With one sparse
matrix there is an item for each of its blocks, and panels span the third axis. With more, there is
an item for each pair of blocks that meet in the two sparsest.
"""

import functools
import math
import string
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import padding, tables
from jbs.backends.operand import Operand, joint_batch
from jbs.backends.xla import panels
from jbs.checks import MAX_EXTENT, Pair

# The elements in the panels of one chunk: enough to share among a CPU's threads.
_CHUNK_ELEMENTS = 2**23

# Where some items lie. An axis's name gives their block coordinate along it, and a matrix's axes
# ("mk", say) give their slot in that matrix. A slot of -1 marks an item that is no work.
type Items = dict[str, jax.Array]
type Listing = tuple[Any, Callable[[jax.Array], Items]]


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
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
        return name[::-1] if matrices[name].transposed else name

    def panel(name: str) -> Pair:
        axes = stored_axes(name)
        return size[axes[0]], size[axes[1]]

    def locate(name: str, items: Items) -> list[jax.Array]:
        if name in sparse:
            return [items[name]]
        return [items[axis] * size[axis] if axis in items else jnp.zeros(1, jnp.int32) for axis in stored_axes(name)]

    sources = {
        name: x.data if x.is_sparse else panels.padded(x.data, panel(name)) for name, x in (("mk", a), ("kn", b))
    }

    def read(name: str, items: Items) -> jax.Array:
        shape = (1, *panel(name)) if name in sparse else panel(name)
        values = panels.gather(sources[name], panels.corners(rank, *locate(name, items)), shape)
        if name in sparse and a.shape[1] % size["k"]:  # Other padding reaches only the result's padding.
            lanes = padding.with_rank(jnp.arange(size["k"], dtype=jnp.int32), rank + 2)
            inside = items["k"][..., None] * size["k"] + lanes < a.shape[1]
            values = jnp.where(jnp.expand_dims(inside, -1 if stored_axes(name)[0] == "k" else -2), values, 0)
        return values

    per_item = math.prod(batch) * sum(math.prod(panel(name)) for name in matrices)
    capacity = matrices[sparse[0]].pattern.capacity
    chunk = math.ceil(capacity / math.ceil(capacity / max(_CHUNK_ELEMENTS // per_item, 1)))

    def step(items_at: Callable[[jax.Array], Items], index: jax.Array, total: jax.Array) -> jax.Array:
        items = items_at(padding.with_rank(index * chunk + jnp.arange(chunk, dtype=jnp.int32), rank + 1))
        if len(sparse) == 3:
            third = sparse[2]
            items[third] = tables.find(matrices[third].pattern.tables, *(items[x] for x in stored_axes(third)))
        is_work = functools.reduce(jnp.logical_and, (items[name] >= 0 for name in sparse))
        target = jnp.where(is_work[..., None], panels.corners(rank, *locate("mn", items)), -1)
        # Matrices whose panels land in one place are summed by the product itself.
        kept = jnp.broadcast_shapes(out.data_batch, target.shape[:-2])
        return panels.scatter(total, target, _multiply(read("mk", items), read("kn", items), a, b, kept, precision))

    shape = out.data.shape if out.is_sparse else panels.padded_shape(out.data.shape, panel("mn"))
    # Without the barrier, XLA keeps one array of zeros for several products and copies it for each.
    total = jnp.full(shape, jax.lax.optimization_barrier((jnp.float32(0), a.data, b.data))[0])
    for count, items_at in _listings({name: matrices[name] for name in sparse[:2]}, rank):
        steps = jnp.asarray((count + chunk - 1) // chunk, jnp.int32)
        total = jax.lax.fori_loop(jnp.int32(0), steps, functools.partial(step, items_at), total)

    total = total.astype(out.data.dtype)
    total = padding.clean(total, out.pattern) if out.is_sparse else total[..., : out.shape[0], : out.shape[1]]
    return padding.poison(total, padding.overflow(out.data_batch, a.layout, b.layout))


def _multiply(left: jax.Array, right: jax.Array, a: Operand, b: Operand, kept: Any, precision: Precision) -> jax.Array:
    """Multiplies `[..., chunk, :, :]` panels, summing over the batch axes where `kept` is 1."""
    rank, chunk = len(kept), left.shape[-3]
    names = string.ascii_uppercase[:rank]
    # Axes that all three have join the chunk: XLA miscompiles some products with several batch axes.
    common = [axis for axis in range(rank) if 1 not in (left.shape[axis], right.shape[axis], kept[axis])]
    others = [axis for axis in range(rank) if axis not in common]

    def arranged(x: jax.Array) -> tuple[jax.Array, str]:
        own = [axis for axis in others if x.shape[axis] != 1]
        merged = math.prod(kept[axis] for axis in common) * chunk
        shape = (*(x.shape[axis] for axis in own), merged, *x.shape[-2:])
        return x.transpose(*others, *common, rank, rank + 1, rank + 2).reshape(shape), "".join(names[i] for i in own)

    (left, left_axes), (right, right_axes) = arranged(left), arranged(right)
    sizes = {axis: kept[axis] for axis in others if kept[axis] != 1 and names[axis] in left_axes + right_axes}
    formula = f"{left_axes}c{'km' if a.transposed else 'mk'},{right_axes}c{'nk' if b.transposed else 'kn'}"
    formula += f"->{''.join(names[axis] for axis in sizes)}cmn"
    multiply = functools.partial(jnp.einsum, formula, precision=precision, preferred_element_type=jnp.float32)
    # XLA's CPU runtime lacks some products of 16-bit floats into float32.
    product = jax.lax.platform_dependent(
        left, right, default=multiply, cpu=lambda x, y: multiply(x.astype(jnp.float32), y.astype(jnp.float32))
    )
    tail = (chunk, *product.shape[-2:])
    product = product.reshape((*(sizes.get(axis, 1) for axis in others), *(kept[axis] for axis in common), *tail))
    return jnp.broadcast_to(jnp.moveaxis(product, range(rank), others + common), (*kept, *tail))


def _listings(leaders: dict[str, Operand], rank: int) -> Iterator[Listing]:
    """The work, as runs of items: how many there are, and a function from their numbers to the items."""
    (name, first), *others = leaders.items()
    capacity = first.pattern.capacity
    coordinates = dict(zip(name, (padding.with_rank(table, rank + 1) for table in first.coordinates), strict=True))

    def blocks_at(slots: jax.Array) -> Items:
        items = {axis: tables.take(table, slots) for axis, table in coordinates.items()}
        return items | {name: jnp.where(items[name[0]] >= 0, slots, -1)}

    if not others:
        yield jnp.minimum(jnp.max(first.pattern.nnz), capacity), blocks_at
        return

    other_name, other = others[0]
    (shared,), (free,) = set(name) & set(other_name), set(other_name) - set(name)
    starts, positions, *order = (other if other_name[0] == shared else other.T).lines
    longest = min(other.pattern.capacity, max(other.pattern.grid))

    def pairs(offset: int, lines: jax.Array) -> Listing:
        begin, end = tables.take(starts, lines), tables.take(starts, lines + 1)
        counts = jnp.where(lines >= 0, jnp.clip(end - begin, 0, longest), 0)
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)

        def pairs_at(numbers: jax.Array) -> Items:
            owner = tables.count_below(ends, numbers + 1)
            place = numbers - tables.take(ends - counts, owner) + tables.take(begin, owner)
            place = jnp.where(numbers < ends[..., -1:], place, -1)
            slots = tables.take(order[0], place) if order else place
            return blocks_at(offset + owner) | {free: tables.take(positions, place), other_name: slots}

        return ends.max(), pairs_at

    run = MAX_EXTENT // max(longest, 1)  # so that the number of a pair fits int32
    for offset in range(0, capacity, run):
        yield pairs(offset, coordinates[shared][..., offset : offset + run])
