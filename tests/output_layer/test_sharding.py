"""The output layer with sharded token axes: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import pytest

from tests.output_layer.checks import POSITIONAL, positional_arguments
from tests.support.meshes import MOVES, check_sharded, mesh_of
from tests.support.sharding import BATCH, BOTH, P, check_vmap

pytestmark = pytest.mark.parametrize("form", POSITIONAL)

TOKENS = {
    "batch": ((4, 6), P("data")),
    "flat": ((24,), P(("data", "model"))),
    "both": ((4, 6), BOTH),
    "sequence": ((1, 16), P(None, "data")),
}


@pytest.mark.quick(form="loss", tokens="both", kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_token_axes_stay_sharded(rng, form, tokens, kind):
    rows, spec = TOKENS[tokens]
    specs, out = [spec, P(), P(), spec, spec], P() if form == "loss" else spec
    check_sharded(mesh_of(kind), POSITIONAL[form][0], positional_arguments(rng, rows), specs, out)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(rng, form, check_vma):
    """Each device has its own number of labelled rows, and its own loss."""
    fn, mesh, specs = POSITIONAL[form][0], mesh_of("auto"), (BOTH, P(), P(), BOTH, BOTH)
    axes = (0, None, None, 0, 0)
    whole = jax.vmap(jax.vmap(fn, axes), axes)

    def own(hidden, weight, bias, scales, labels):
        if mesh.size == 1:
            return whole(hidden, weight, bias, scales, labels)
        return fn(hidden[0, 0], weight, bias, scales[0, 0], labels[0, 0])[None, None]

    mapped = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=BOTH, check_vma=check_vma)
    check_sharded(mesh, mapped, positional_arguments(rng, (*BATCH, 5)), specs, BOTH, whole=whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_sharded_axes(rng, form, kind):
    hidden, weight, bias, scales, labels = positional_arguments(rng, (*BATCH, 5))
    check_vmap((POSITIONAL[form][0], hidden, [weight], [bias], scales, labels), kind)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [P("data"), P(None, "model")], ids=["features", "vocabulary"])
def test_auto_axes_gather_a_weight_that_is_stored_sharded(rng, form, stored):
    arguments, specs = positional_arguments(rng, (4, 6), 16, 38), [P("data"), stored, P(), P("data"), P("data")]
    check_sharded(mesh_of("auto"), POSITIONAL[form][0], arguments, specs, allowed=MOVES)
