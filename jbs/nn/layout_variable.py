"""Keeps a layer's pattern in its state as one array, which Flax's sharding and saving tools expect of a Variable."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jbs.checks import Pair
from jbs.layout import Layout, grid_of
from jbs.tables import Tables

# Users' checkpoints hold the tables in this order.
_FIELDS = ("row_starts", "rows", "columns", "column_starts", "column_rows", "column_slots", "overflowed")


class LayoutVariable(nnx.Variable[jax.Array]):
    """A layout's int32 tables, end to end. It is no Param, so optimisers leave it alone, and checkpoints keep it."""

    def set_value(self, value: Any, **options: Any) -> None:
        """Also takes a Layout. The layer's blocks stay in their slots: `SparseLinear.relayout` moves them too."""
        super().set_value(packed(value) if isinstance(value, Layout) else value, **options)


def packed(layout: Layout) -> jax.Array:
    tables = layout.tables._replace(overflowed=layout.tables.overflowed[..., None])
    return jnp.concatenate([getattr(tables, name) for name in _FIELDS], axis=-1)


def unpacked(array: jax.Array, shape: Pair, block: Pair, capacity: int) -> Layout:
    """The dynamic layout that was packed."""
    height, width = grid_of(shape, block)
    *starts, length = itertools.accumulate((height + 1, capacity, capacity, width + 1, capacity, capacity, 1))
    if jnp.shape(array)[-1:] != (length,):
        raise ValueError(
            f"the layer's layout, of shape {jnp.shape(array)}, is not that of a {shape} matrix in {capacity} blocks of "
            f"{block}; change the pattern with relayout, and restore only into a layer of the same sizes"
        )
    tables = Tables(**dict(zip(_FIELDS, jnp.split(array, starts, axis=-1), strict=True)))
    return Layout(shape, block, False, tables._replace(overflowed=tables.overflowed[..., 0]))
