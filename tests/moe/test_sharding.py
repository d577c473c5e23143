"""`jbs.moe` with sharded tokens and hidden layers: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import pytest

from tests.moe.checks import POSITIONAL, positional_arguments
from tests.support.meshes import check_sharded, mesh_of
from tests.support.sharding import BATCH, BOTH, P, check_batch_axes, check_gathered, check_vmap

MOE, WHOLE = POSITIONAL[0], [P()] * 5
BY_WIDTH = [P(None, None, "model"), P(None, None, "model"), P(None, "model"), P(None, "model"), P()]
TOKENS = {
    "batch": ((4, 6), P("data")),
    "flat": ((24,), P(("data", "model"))),
    "both": ((4, 6), BOTH),
    "sequence": ((1, 16), P(None, "data")),
}


def with_shared_experts(rng):
    x, weights, *shared, experts = positional_arguments(rng, (*BATCH, 5))
    return MOE, x, weights, *([array] for array in shared), experts


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_token_axes_stay_sharded(rng, tokens, kind):
    shape, spec = TOKENS[tokens]
    check_sharded(mesh_of(kind), MOE, positional_arguments(rng, shape), [spec, spec, *WHOLE, spec], spec)


@pytest.mark.thorough
@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_hidden_axis_stays_sharded(rng, kind):
    """The bias of `down` must be added once, not once for each device."""
    spec = P("data")
    check_sharded(mesh_of(kind), MOE, positional_arguments(rng, (4, 6)), [spec, spec, *BY_WIDTH, spec], spec)


@pytest.mark.slow
def test_shard_map_over_tokens(rng):
    check_batch_axes(with_shared_experts(rng), "shard_map")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_sharded_axes(rng, kind):
    check_vmap(with_shared_experts(rng), kind)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["experts", "hidden"])
def test_shard_map_over_the_matrices(rng, axis):
    mesh, spec = mesh_of("auto"), P("data")
    specs = (spec, spec, *([P("model")] * 5 if axis == "experts" else BY_WIDTH), spec)

    def own(x, weights, gate, up, down, up_bias, down_bias, experts):
        if axis == "experts":
            experts -= jax.lax.axis_index("model") * len(up)
        else:
            down_bias /= jax.lax.axis_size("model")
        return jax.lax.psum(MOE(x, weights, gate, up, down, up_bias, down_bias, experts), "model")

    mapped = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=spec)
    check_sharded(mesh, mapped, positional_arguments(rng, (4, 6), (4, 12, 20)), specs, spec, whole=MOE)


@pytest.mark.slow
def test_auto_axes_gather_sharded_experts(rng):
    spec = P("data")
    check_gathered(MOE, positional_arguments(rng, (4, 6), (4, 12, 20)), [spec, spec, *[P("model")] * 5, spec])
