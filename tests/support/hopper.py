"""Runs Hopper's kernels on a GPU, and checks that they are the ones that ran."""

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from jbs.core import device
from tests.support.reference import TOLERANCE, assert_close
from tests.support.safety import check_garbage


def fast_kernels(fn, *args):
    return {name[7:-7] for name in jbs.kernels_used(fn, *args) if name.startswith("hopper_")}


def requiring(expected):
    """A `jit` that requires those of Hopper's kernels."""

    def transform(fn):
        jitted = jax.jit(fn)

        def run(*args):
            assert fast_kernels(jitted, *args) == expected
            return jitted(*args)

        return run

    return transform


def on(expected, looseness=2):
    """`requiring`, and results that are close to the portable kernels'."""

    def transform(fn):
        def run(*args):
            results = requiring(expected)(fn)(*args)
            with jbs.use_backend("portable"):
                others = requiring(set())(fn)(*args)
            for ours, theirs in zip(*map(jax.tree.leaves, (results, others)), strict=True):
                tolerance = looseness * TOLERANCE.get(ours.dtype.name, 0)
                assert_close(ours, np.asarray(theirs, np.float64), max(tolerance, 1e-3), floor=0.25, neighbours=3)
            return results

        return run

    return transform


def check_bad_layouts(rng, step, block, expected):
    """`step` takes the layout of two 512 x 512 matrices. Overflow or garbage in the first must not harm the second."""
    side, step = 512 // block, jax.jit(step)
    cells = np.stack([np.ones((1, side, side), bool), np.tri(side, dtype=bool)[None]])
    layout = jax.jit(lambda cells: jbs.Layout.from_mask(cells, block, capacity=side * side - 1))(cells)
    assert fast_kernels(step, layout) == expected
    for array in step(layout):
        assert jnp.isnan(array[0]).all()
        assert jnp.isfinite(array[1]).all()
    check_garbage(rng, step, layout)


def check_repeatable(fn, shapes, expected):
    """Requires the same bits from 200 runs of `fn` and its gradient on the whole GPU."""

    @jax.jit
    def step(*args):
        result, pullback = jax.vjp(fn, *args)
        return [x.view(jnp.uint16) for x in (result, *pullback(result))]

    args = [jax.random.normal(jax.random.key(n), shape, jnp.bfloat16) for n, shape in enumerate(shapes)]
    with device.assume(device.attached()):
        assert fast_kernels(step, *args) == expected
        first = step(*args)
        for _ in range(200):
            assert all(map(jnp.array_equal, step(*args), first))
