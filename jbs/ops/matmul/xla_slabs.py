"""Cuts a product with one sparse matrix into slabs along the axis that only the dense ones have.

A panel that spans the rows of a dense matrix is a narrow column in memory, which a CPU reads slowly.
So a slab at a time is rearranged into a stack of panels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand
from jbs.ops.common import panels

# Takes `a`, `b`, `out` and the names of those among them whose panels are to be stacked.
type Product = Callable[[Operand, Operand, Operand, set[str]], jax.Array]

# A slab has about this many elements, so that it stays in the cache, and at least this many rows.
_SLAB_ELEMENTS = 2**21
_LEAST_ROWS = 256


def multiply(product: Product, a: Operand, b: Operand, out: Operand) -> jax.Array:
    """Runs `product`, slab by slab where that pays."""
    matrices = {"mk": a, "kn": b, "mn": out}
    dense = {name: x for name, x in matrices.items() if not x.is_sparse}
    if len(dense) != 2:
        return product(a, b, out, set())
    (axis,) = set.intersection(*map(set, dense))
    (layout,) = (x.pattern for x in matrices.values() if x.is_sparse)
    narrow = {name for name, x in dense.items() if x.oriented(name)[0] == axis}
    length = {"m": a.shape[0], "k": a.shape[1], "n": b.shape[1]}[axis]
    width = max(_SLAB_ELEMENTS // max(layout.shape), _LEAST_ROWS)
    # Stacking costs a pass over the dense matrices, which only panels used several times repay.
    if not narrow or length <= width or layout.capacity < 2 * max(layout.grid):
        return product(a, b, out, set())
    stored_axis = {name: -2 if name in narrow else -1 for name in dense}

    def add_slab(total: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        left, right = (
            Operand(jax.lax.dynamic_slice_in_dim(x.data, start, size, stored_axis[name]), None, x.transposed)
            if name in dense
            else x
            for name, x in (("mk", a), ("kn", b))
        )
        shape = total.shape if out.is_sparse else (*out.data_batch, left.shape[0], right.shape[1])
        part = product(left, right, Operand(jax.ShapeDtypeStruct(shape, total.dtype), out.layout), narrow)
        if out.is_sparse:
            return total + part
        return jax.lax.dynamic_update_slice_in_dim(total, part, start, stored_axis["mn"])

    whole, rest = divmod(length, width)
    total = panels.accumulator(out.data.shape, a.data, b.data).astype(jnp.float32 if out.is_sparse else out.data.dtype)
    total = jax.lax.fori_loop(0, whole, lambda number, total: add_slab(total, number * width, width), total)
    return (add_slab(total, whole * width, rest) if rest else total).astype(out.data.dtype)
