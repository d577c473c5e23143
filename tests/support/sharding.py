"""Arguments with two batch axes, and the checks that each family's `test_sharding.py` runs on them."""

import jax
import numpy as np
import pytest

import jbs
from jbs import layouts
from tests.support.meshes import MOVES, check_sharded, mesh_of, put
from tests.support.reference import Pattern

P, RNG = jax.P, np.random.default_rng(0)
BATCH, SHAPE = (4, 2), (24, 32)
BOTH = P("data", "model")


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def integers(high, *shape):
    return RNG.integers(high, size=shape, dtype=np.int32)


def sparse(shape=SHAPE, batch=BATCH):
    """With a pattern of its own in each matrix."""
    return Pattern.random(RNG, (*batch, *shape), dynamic=True).sparse(normal(*batch, *shape))


BAND, FULL = layouts.banded(SHAPE, 16, 1, 0), jbs.Layout.full(SHAPE, 16)
X, Y, DENSE, WEIGHT = sparse(), sparse(), normal(*BATCH, *SHAPE), sparse((32, 32), ())
STATIC = jbs.BlockSparse(normal(*BATCH, 3, 16, 16), BAND)
INDEX = jbs.BlockSparse(integers(24, *X.blocks.shape), X.layout)
ROWS, COLUMNS, SCORES = normal(*BATCH, 24), normal(*BATCH, 32), normal(*BATCH, 2, 2)


def check_batch_axes(case, kind):
    """Requires that the batch axes stay sharded, on that kind of mesh or under "shard_map".

    `case` is a function and then its arguments. One that all devices share is wrapped in a list.
    """
    (fn, *given), mesh = case, mesh_of(kind)
    args = [x[0] if isinstance(x, list) else x for x in given]
    specs = tuple(P() if isinstance(x, list) else BOTH for x in given)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=BOTH)
    check_sharded(mesh, mapped if kind == "shard_map" else fn, args, specs, BOTH, whole=fn)


def check_vmap(case, kind):
    """`check_batch_axes`, with both batch axes mapped by `vmap`."""
    fn, *given = case
    axes = tuple(None if isinstance(x, list) else 0 for x in given)
    args = [x[0] if isinstance(x, list) else x for x in given]
    specs = [P() if axis is None else BOTH for axis in axes]
    check_sharded(mesh_of(kind), jax.vmap(jax.vmap(fn, axes), axes), args, specs, BOTH)


def check_gathered(fn, args, specs):
    """Auto axes may lie where an operation cannot be divided. XLA then gathers the array."""
    check_sharded(mesh_of("auto"), fn, args, specs, allowed=MOVES)


def check_refused(fn, args, specs):
    """Explicit axes that lie there are an error."""
    if jax.device_count() < 8:
        pytest.skip("one device divides nothing")
    mesh = mesh_of("explicit")
    with (
        jax.set_mesh(mesh),
        pytest.raises(ValueError, match=r"cannot be sharded over '\w+' along axis .* jax\.reshard"),
    ):
        jax.jit(fn)(*put(mesh, args, specs))
