"""Cache blocking for SpMM and SDDMM in plain JAX: splits the product into slabs along the axis that is only dense.

A panel that spans all the rows of a dense matrix is a narrow, strided column in memory, which a CPU reads slowly. So
one slab at a time is rearranged into a stack of contiguous panels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand, sum_dtype
from jbs.ops.common import panels

# Takes `a`, `b`, `out` and the names of those among them whose panels are to be stacked.
type Product = Callable[[Operand, Operand, Operand, set[str]], jax.Array]

# A slab has about this many elements, so that it stays in the cache, and at least this many rows.
_SLAB_ELEMENTS = 2**21
_MIN_SLAB_ROWS = 256


def multiply(product: Product, a: Operand, b: Operand, out: Operand) -> jax.Array:
    """Runs `product`, slab by slab where that pays."""
    matrices = {"mk": a, "kn": b, "mn": out}
    dense = {name: x for name, x in matrices.items() if not x.is_sparse}
    if len(dense) != 2 or not jnp.issubdtype(out.data.dtype, jnp.inexact):  # A sum would spoil an integer's sentinel.
        return product(a, b, out, set())
    (axis,) = set.intersection(*map(set, dense))
    (layout,) = (x.pattern for x in matrices.values() if x.is_sparse)
    strided = {name for name, x in dense.items() if x.oriented(name)[0] == axis}
    length = {"m": a.shape[0], "k": a.shape[1], "n": b.shape[1]}[axis]
    width = max(_SLAB_ELEMENTS // max(layout.shape), _MIN_SLAB_ROWS)
    # Stacking costs a pass over the dense matrices, which pays only if each panel is used several times.
    if not strided or length <= width or layout.capacity < 2 * max(layout.grid):
        return product(a, b, out, set())
    stored_axis = {name: -2 if name in strided else -1 for name in dense}

    def add_slab(acc: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        left, right = (
            Operand(jax.lax.dynamic_slice_in_dim(x.data, start, size, stored_axis[name]), None, x.transposed)
            if name in dense
            else x
            for name, x in (("mk", a), ("kn", b))
        )
        shape = acc.shape if out.is_sparse else (*out.data_batch, left.shape[0], right.shape[1])
        part = product(left, right, Operand(jax.ShapeDtypeStruct(shape, acc.dtype), out.layout), strided)
        if out.is_sparse:
            return acc + part
        return jax.lax.dynamic_update_slice_in_dim(acc, part, start, stored_axis["mn"])

    full_slabs, remainder = divmod(length, width)
    dtype = sum_dtype(out.data.dtype) if out.is_sparse else out.data.dtype
    acc = panels.accumulator(out.data.shape, a.data, b.data, dtype=dtype)
    acc = jax.lax.fori_loop(0, full_slabs, lambda index, acc: add_slab(acc, index * width, width), acc)
    return (add_slab(acc, full_slabs * width, remainder) if remainder else acc).astype(out.data.dtype)
