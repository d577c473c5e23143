"""Runs a function that takes an `axis_name` on several ranks: simulated devices, or a `vmap` on one GPU."""

import jax
import jax.numpy as jnp
from jax._src.core import extend_axis_env_nd
from jax.sharding import AxisType

AXIS = "ranks"


def bound_axis(count=4):
    """Keeps the axis of `on_ranks` bound on one GPU, where JAX traces custom derivatives after its `vmap` has ended."""
    return extend_axis_env_nd([(AXIS, count)] if jax.device_count() < count else [])


def on_ranks(fn, in_axes, out_axes, count=4, check_vma=True):
    """Each rank gets its piece of an argument along that argument's axis, or all of it for None."""
    if jax.device_count() >= count:
        mesh = jax.make_mesh((count,), (AXIS,), (AxisType.Auto,), devices=jax.devices()[:count])
        specs = _map(lambda axis: jax.P() if axis is None else jax.P(*[None] * axis, AXIS), (in_axes, out_axes))
        return jax.shard_map(fn, mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=check_vma)

    def split(axis, x):
        return x if axis is None else jnp.reshape(x, (*x.shape[:axis], count, -1, *x.shape[axis + 1 :]))

    def mapped(*args):
        results = jax.vmap(fn, in_axes, out_axes, axis_name=AXIS)(*_map(split, in_axes, args))
        return _map(lambda axis, x: x if axis is None else jax.lax.collapse(x, axis, axis + 2), out_axes, results)

    return mapped


def _map(fn, axes, *trees):
    return jax.tree.map(fn, axes, *trees, is_leaf=lambda axis: axis is None)
