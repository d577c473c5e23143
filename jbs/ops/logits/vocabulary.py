"""`Vocabulary`: the mesh axes that divide the classes among devices, and the collectives that work along them.

Each device has a run of the classes, and the same rows, indices and cotangents. A result that has no axis of classes
is a **share**: the devices' shares add up to its value. Sharding rules and `axis_name` then need only a `psum`.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jbs.base import sharding
from jbs.base.sharding import MeshAxes
from jbs.core.sharding_rule import Placement

CLASSES = (("classes",),)  # a last axis of classes, in a sharding rule


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """With no axes, one device has all the classes, and the methods change nothing."""

    axes: MeshAxes = ()

    @classmethod
    def of(cls, axis_name: Any) -> Self:
        axes = sharding.named_axes(axis_name)
        if not set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            raise ValueError(f"axis_name must name axes of a jax.shard_map, not of a vmap, got {axis_name!r}")
        return cls(axes)

    def across(self, placement: Placement) -> Self:
        return type(self)(self.axes + placement.get(CLASSES[0][0], ()))

    def size(self, own: int) -> int:
        """The number of classes, if each device has `own`."""
        return own * jax.lax.axis_size(self.axes)

    def own_index(self, index: jax.Array, own: int) -> jax.Array:
        """The place of each class among this device's, or `own` if it is elsewhere. A negative index stays.

        This is for backends, whose arrays do not say which mesh axes they vary over. Nor does the result.
        """
        if not self.axes:
            return index
        place = index - _unmarked.bind(self._rank()) * own
        return jnp.where(index < 0, index, jnp.where((place >= 0) & (place < own), place, own))

    def max(self, x: jax.Array) -> jax.Array:
        return jax.lax.pmax(x, self.axes) if self.axes else x

    def sum[Tree](self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, self.axes) if self.axes else tree

    def share[Tree](self, tree: Tree) -> Tree:
        """A share of values that all the devices have. The first device's is the whole, so that the sum is exact."""
        return jax.tree.map(lambda x: jnp.where(self._rank() == 0, x, 0), tree) if self.axes else tree

    def gathered(self, x: jax.Array, axis: int) -> jax.Array:
        """All the classes of an array."""
        return jax.lax.all_gather(x, self.axes, axis=axis % x.ndim, tiled=True) if self.axes else x

    def own_part(self, x: jax.Array, axis: int) -> jax.Array:
        """Undoes `gathered`."""
        own = x.shape[axis] // self.size(1)
        return jax.lax.dynamic_slice_in_dim(x, self._rank() * own, own, axis % x.ndim) if self.axes else x

    def _rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axes)


UNDIVIDED = Vocabulary()

# The identity, whose result's type does not say which mesh axes it varies over. JAX has no such cast.
_unmarked = Primitive("jbs_unmarked")
_unmarked.def_abstract_eval(lambda x: x.update(manual_axis_type=type(x.manual_axis_type)()))
mlir.register_lowering(_unmarked, lambda _, x: [x])
