"""Checks a function on sharded arrays against itself on one device, which the other tests compare with float64."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from tests.support.reference import TOLERANCE, assert_close

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
MOVES = {"all-gather", "all-to-all", "collective-permute"}


def mesh_of(kind, data=4, model=2):
    """Eight devices, or the one GPU."""
    shape = (data, model) if jax.device_count() >= data * model else (1, 1)
    kinds = KINDS["explicit"], KINDS["auto"]
    return jax.make_mesh(shape, ("data", "model"), kinds if kind == "mixed" else (KINDS.get(kind, kinds[1]),) * 2)


def put(mesh, args, specs):
    """`specs` has a PartitionSpec for each argument, which applies to all of its leaves."""
    # Sharding an array that is on a device compiles a program. Sharding one from the host does not.
    args = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else jax.device_get(x), list(args))
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]


def collective_sizes(compiled):
    """The name of each collective, with the number of entries in each of its arrays."""
    found = re.findall(rf" = (.+?) ({'|'.join(MOVES)}|all-reduce|reduce-scatter)(?:-start)?\(", compiled.as_text())
    shapes = [(name, shape) for types, name in found for shape in re.findall(r"\[([\d,]*)\]", types)]
    return [(name, math.prod(map(int, filter(None, shape.split(","))))) for name, shape in shapes]


def collectives(compiled):
    return {name for name, _ in collective_sizes(compiled)}


def with_gradients(fn):
    """The result, and the gradients of its floats for a cotangent that is made from it."""

    def floats(tree):
        return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(*args):
        outputs, pullback, result = jax.vjp(lambda *args: (floats(y := fn(*args)), y), *args, has_aux=True)
        return result, floats(pullback([jnp.cos(x) for x in outputs]))

    return both


def assert_same(actual, expected):
    """Both sides are rounded, so each may be off by the tolerance."""
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if jnp.issubdtype(ours.dtype, jnp.floating):
            assert_close(ours, np.asarray(theirs, np.float64), 2 * TOLERANCE[ours.dtype.name], floor=0.1)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check_sharded(mesh, fn, args, specs, out=None, whole=None, allowed=()):
    """Requires the values and gradients of `whole`, by default `fn`, with no array moved between devices.

    `out` is the PartitionSpec that the first leaf of the result must have.
    """
    expected, args = jax.jit(with_gradients(whole or fn))(*args), put(mesh, args, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(fn)).lower(*args).compile()
        actual = compiled(*args)
    assert_same(actual, expected)
    assert collectives(compiled) & MOVES <= set(allowed)
    if out is not None:
        first = jax.tree.leaves(actual)[0]
        assert first.sharding.is_equivalent_to(jax.NamedSharding(mesh, out), first.ndim)


def on_mesh(mesh, specs, out, allowed=()):
    """A `transform` for `reference.check` that shards the inputs and the cotangent, and lets no array move."""

    def transform(fn):
        def run(leaves, layouts, cotangent):
            args = put(mesh, leaves, specs), layouts, *put(mesh, [cotangent], [out])
            with jax.set_mesh(mesh):
                compiled = jax.jit(fn).lower(*args).compile()
            assert collectives(compiled) & MOVES <= set(allowed)
            return compiled(*args)

        return run

    return transform


def mesh(kind=AxisType.Auto):
    """Two devices along one axis, or the one GPU."""
    return jax.make_mesh((min(jax.device_count(), 2),), ("data",), axis_types=(kind,))
