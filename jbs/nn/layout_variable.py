"""Stores a layer's block CSR and CSC indices as one array, which Flax's sharding and checkpoint tools expect."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jbs.sparse.block_csr import BlockIndices
from jbs.sparse.layout import Layout, grid_of

# Users' checkpoints hold the index arrays in this order.
_FIELDS = ("row_starts", "rows", "columns", "column_starts", "column_rows", "column_slots", "overflowed")


class LayoutVariable(nnx.Variable[jax.Array]):
    """A Flax Variable that holds a layout's int32 index arrays, concatenated into one.

    It is not a Param, so optimisers leave it alone, but checkpoints still save it.
    """

    @classmethod
    def of(cls, layout: Layout) -> Self:
        """For the library: a Variable that holds `layout`, and accepts others of its shape, block and capacity."""
        return cls(_packed(layout), sizes=(layout.shape, layout.block, layout.capacity))

    @property
    def pattern(self) -> Layout:
        """The stored pattern, as a dynamic Layout."""
        (shape, block, capacity), array = self.sizes, self[...]
        height, width = grid_of(shape, block)
        sizes = height + 1, capacity, capacity, width + 1, capacity, capacity, 1
        *starts, length = itertools.accumulate(sizes, initial=0)
        if jnp.shape(array)[-1:] != (length,):
            raise ValueError(
                f"the layer's layout, of shape {jnp.shape(array)}, is not that of a {shape} matrix in {capacity} "
                f"blocks of {block}: restore a checkpoint only into a layer of the same sizes"
            )
        parts = {name: array[..., at : at + size] for name, at, size in zip(_FIELDS, starts, sizes, strict=True)}
        return Layout(shape, block, False, BlockIndices(**parts)._replace(overflowed=parts["overflowed"][..., 0]))

    def fitted(self, layout: Layout) -> Layout:
        """For the library: checks `layout`'s shape and block size, and makes it dynamic with this capacity."""
        shape, block, capacity = self.sizes
        if (layout.shape, layout.block) != (shape, block):
            raise ValueError(f"the layout must keep the layer's shape {shape} and block size {block}, got {layout}")
        return layout if not layout.is_static and layout.capacity == capacity else layout.with_capacity(capacity)

    def set_value(self, value: Any, **options: Any) -> None:
        """Sets the value, which may also be given as a Layout.

        This leaves the layer's blocks in their slots. Use `SparseLinear.relayout` to move them with the pattern.
        """
        super().set_value(_packed(self.fitted(value)) if isinstance(value, Layout) else value, **options)


def _packed(layout: Layout) -> jax.Array:
    tables = layout.tables._replace(overflowed=layout.tables.overflowed[..., None])
    return jnp.concatenate([getattr(tables, name) for name in _FIELDS], axis=-1)
