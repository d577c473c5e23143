"""Batch and head axes stay sharded."""

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.selected.checks import Call, whole
from tests.support.meshes import check_sharded, mesh_of, put
from tests.support.sharding import check_gathered, check_refused

P = jax.P
TOKENS, EXAMPLES, OFFSETS = P("data", None, "model"), P("data"), np.array([0, 24, 9, 17], np.int32)


def attend(q, k, v, indices, offsets):
    options = {"mask": masks.window(offsets + 5), "q_offset": offsets, "value_size": 16 if v is None else None}
    return jbs.selected_attention(q, k, v, indices, block=2 if v is None else 16, return_lse=True, **options)


def select(q, k, weights, offsets):
    return jbs.top_keys(q, k, 5, weights=weights, relu=True, is_causal=True, q_offset=offsets, local=1)


def arrays(call):
    return call.q, call.k, call.v, call.indices, OFFSETS


def check(kind, fn, args, specs):
    mesh = mesh_of(kind)
    forms = {"shard_map": jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=TOKENS), "vmap": jax.vmap(fn)}
    check_sharded(mesh_of("explicit") if kind == "vmap" else mesh, forms.get(kind, fn), args, specs, TOKENS, whole=fn)


KINDS = pytest.mark.parametrize("kind", ["auto", "explicit", "mixed", "shard_map", "vmap"])


@pytest.mark.quick(kind="explicit")
@KINDS
def test_batch_and_heads(rng, kind):
    check(kind, attend, arrays(Call.on("blocks", rng, batch=(4,))), (*[TOKENS] * 4, EXAMPLES))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_indices_that_all_heads_share(rng, kind):
    check(kind, attend, arrays(Call.on("blocks", rng, batch=(4,), shared=True)), (*[TOKENS] * 3, EXAMPLES, EXAMPLES))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_every_device_has_the_whole_latent(rng, kind):
    check(kind, attend, arrays(Call.on("latent", rng, batch=(4,))), (TOKENS, *[EXAMPLES] * 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mask_function_counts_the_whole_batch(rng, kind):
    def by_example(q, k, v, indices):
        return jbs.selected_attention(q, k, v, indices, block=16, mask=masks.from_mod(lambda b, h, i, j: j % 4 != b))

    check(kind, by_example, arrays(Call.on("blocks", rng, batch=(4,)))[:4], (TOKENS,) * 4)


def scored(rng, key_heads=2):
    return whole(rng, 4, 21, 4, 8), whole(rng, 4, 45, key_heads, 8), whole(rng, 4, 21, 4), OFFSETS


@pytest.mark.quick(kind="auto")
@KINDS
def test_top_keys(rng, kind):
    check(kind, select, scored(rng), (*[TOKENS] * 3, EXAMPLES))


@pytest.mark.slow
def test_top_keys_sums_a_whole_group_even_if_it_is_sharded(rng):
    check_gathered(select, scored(rng, 1), (TOKENS, EXAMPLES, TOKENS, EXAMPLES))


@pytest.mark.slow
def test_top_keys_refuses_a_group_that_is_sharded_explicitly(rng):
    if jax.device_count() < 8:
        pytest.skip("one device divides nothing")
    mesh = mesh_of("explicit")
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"sums over the query heads of a group.*jax\.reshard"):
        jax.jit(select)(*put(mesh, scored(rng, 1), (TOKENS, EXAMPLES, TOKENS, EXAMPLES)))


@pytest.mark.slow
def test_tokens_on_an_auto_axis_are_gathered(rng):
    check_gathered(attend, arrays(Call.on("blocks", rng, (22, 46), batch=(4,))), (*[P("data", "model")] * 4, EXAMPLES))


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("argument", "spec"),
    [(0, P(None, "model")), (1, P(None, "model")), (3, P(None, "model")), (3, P(None, None, None, "model"))],
)
def test_tokens_and_slots_cannot_be_sharded_explicitly(rng, argument, spec):
    specs = [spec if n == argument else P() for n in range(5)]
    check_refused(attend, arrays(Call.on("blocks", rng, (22, 46), batch=(4,), n=4)), specs)
