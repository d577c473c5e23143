"""What the devices of a ring send and compute, and rings on meshes with other axes."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.ring.checks import ring
from tests.support.meshes import MOVES, check_sharded, mesh_of
from tests.support.sharding import integers, normal

P = jax.P


@pytest.mark.once
@hypothesis.given(st.integers(1, 16), st.integers(0, 20))
def test_zigzag_is_a_permutation_that_evens_out_causal_work(devices, share):
    order = jbs.zigzag(devices * share, devices)
    assert sorted(order) == list(range(devices * share))
    assert np.ptp(order.reshape(devices, share).sum(1)) <= share % 2 * (devices - 1) * share


def transfers(jaxpr):
    """How many times the program sends floats."""
    count = 0
    for x in jaxpr.eqns:
        count += x.primitive.name == "ppermute" and x.outvars[0].aval.dtype == np.uint32
        count += x.params.get("length", 1) * sum(map(transfers, jax.extend.core.jaxprs_in_params(x.params)))
    return count


@pytest.mark.once
@pytest.mark.parametrize(
    ("mask", "hops"),
    [(masks.window(0), 0), (masks.window(4), 1), (masks.window(5), 2), (masks.window(9, 1), 4), (masks.causal(), 7)],
)
def test_a_window_makes_only_the_hops_that_it_needs(mask, hops):
    if jax.device_count() < 8:
        pytest.skip("needs eight devices")
    x, attend = normal(1, 32, 1, 8), ring(mask, ranks=8)
    assert transfers(jax.make_jaxpr(attend)(x, x, x)) == hops
    assert transfers(jax.make_jaxpr(jax.grad(lambda x: attend(x, x, x).sum()))(x)) <= 3 * hops


def attend(q, k, v, ids, axis_name=None):
    if axis_name is None:
        return jbs.attention(q, k, v, masks.segments(ids), is_causal=True)
    return jbs.ring_attention(q, k, v, axis_name=axis_name, segment_ids=ids, is_causal=True)


LAYOUTS = {
    "batch": (P("model", "data"), P("model", "data"), "data"),
    "heads": (P(None, "data", "model"), P(None, "data"), "data"),
    "two axes": (P(None, ("model", "data")), P(None, ("model", "data")), ("model", "data")),
}


def arguments():
    return normal(2, 32, 4, 8), normal(2, 32, 2, 8), normal(2, 32, 2, 6), np.sort(integers(3, 2, 32))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_axes_of_the_mesh(kind, layout):
    mesh, (spec, of_ids, axis_name) = mesh_of(kind), LAYOUTS[layout]
    specs = spec, spec, spec, of_ids
    mapped = jax.shard_map(functools.partial(attend, axis_name=axis_name), mesh=mesh, in_specs=specs, out_specs=spec)
    check_sharded(mesh, mapped, arguments(), specs, spec, whole=attend, allowed={"collective-permute"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("layout", ["batch", "heads"])
def test_a_shard_map_over_the_tokens_alone(kind, layout):
    if kind == "auto" and jbs.current_backend() == "interpret":
        pytest.skip("the interpreter cannot run under Auto axes inside a shard_map")
    mesh, (spec, of_ids, _), tokens = mesh_of(kind), LAYOUTS[layout], P(None, "data")
    own = functools.partial(attend, axis_name="data")
    mapped = jax.shard_map(own, mesh=mesh, in_specs=tokens, out_specs=tokens, axis_names={"data"})
    allowed = MOVES if kind == "auto" else {"collective-permute"}
    check_sharded(mesh, mapped, arguments(), (spec, spec, spec, of_ids), whole=attend, allowed=allowed)
