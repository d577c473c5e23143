"""The paged operations under `jit`, `scan` and `vmap`, and on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.paged.reference import Batch, assert_matches
from tests.support import meshes
from tests.support.sharding import check_refused

P = jax.P


def step(k_pages, v_pages, q, k, v, *tables):
    k_pages, v_pages = jbs.append_to_pages(k_pages, k, *tables), jbs.append_to_pages(v_pages, v, *tables)
    return k_pages, v_pages, jbs.paged_attention(q, k_pages, v_pages, *tables, return_lse=True)


def test_decoding_in_a_scan_equals_one_prefill(rng):
    batch = Batch.random(rng, [11, 11], [11, 11], page=4)
    q, k, v = (np.stack(x, 1) for x in (np.split(batch.q, 2), batch.keys, batch.values))

    def token(pools, inputs):
        *pools, result = step(*pools, *inputs[:3], batch.table, jnp.full(2, inputs[3]))
        return pools, result

    pools = [jnp.full_like(batch.k_pages, jnp.nan)] * 2
    results = jax.lax.scan(token, pools, (q, k, v, np.arange(1, 12)))[1]
    assert_matches([jax.lax.collapse(x.swapaxes(0, 1), 0, 2) for x in results], batch.expected())


@pytest.mark.slow
def test_new_tables_do_not_recompile(rng):
    batch = Batch.random(rng, [30, 20], [3, 20])
    attend = jax.jit(lambda mask, *x: jbs.paged_attention(*x, mask=mask))
    attend(masks.prefix([3, 4]), *batch.arguments)
    with jax.no_tracing():
        out = attend(FIRST, *batch.arguments[:3], batch.table[::-1], batch.lengths[::-1], np.int32([0, 1, 2]))
    np.testing.assert_allclose(out[:2, ::2], [batch.values[1][0], batch.values[0][0]], rtol=1e-5)


FIRST = masks.prefix([1, 1])


@pytest.mark.thorough
@pytest.mark.quick(shared=False)
@pytest.mark.parametrize("shared", [False, True], ids=["everything", "queries alone"])
def test_vmap(rng, shared):
    batches = [Batch.random(rng, [30, 20], counts) for counts in ([3, 20], [22, 1])]
    if shared:
        batches[1] = Batch(**vars(batches[0]) | {"q": batches[1].q})
    axes = [0, *[None if shared else 0] * 5]
    pairs = zip(axes, *(x.arguments for x in batches), strict=True)
    arguments = [a if axis is None else np.stack([a, b]) for axis, a, b in pairs]
    results = jax.vmap(lambda *x: jbs.paged_attention(*x, mask=masks.window(9), return_lse=True), axes)(*arguments)
    for index, batch in enumerate(batches):
        assert_matches([x[index] for x in results], batch.expected(lambda b, h, i, j: i - j <= 9))


@pytest.mark.thorough
@pytest.mark.quick(kind="explicit", key_heads=2, shape=(4, 2))
@pytest.mark.parametrize(
    ("kind", "key_heads"), [("auto", 2), ("explicit", 2), ("mixed", 2), ("auto", 1), ("explicit", 1)]
)
@pytest.mark.parametrize("shape", [(4, 2), (1, 1)], ids=["eight devices", "one"])
def test_heads_stay_sharded(rng, kind, key_heads, shape):
    """With one key head, as in MLA, every device has the whole pool."""
    batch = Batch.random(rng, [30, 20], [1, 20], heads=(4, key_heads), latent=key_heads == 1)
    new = np.concatenate([batch.keys[0][-1:], batch.keys[1]])
    sinks, scales = np.arange(4, dtype=np.float32), np.array([0.5, 2][:key_heads], np.float32)

    def by_head(score, b, h, i, j):
        return score * (h + b + 1).astype(score.dtype) / 4

    def serve(q, k_pages, v_pages, new, sinks, scales, *tables):
        k_pages = jbs.append_to_pages(k_pages, new, *tables)
        options = {"sinks": sinks, "k_scale": scales, "v_scale": scales, "score_mod": by_head, "value_size": 16}
        return k_pages, jbs.paged_attention(q, k_pages, v_pages, *tables, return_lse=True, **options)

    mesh, keys = meshes.mesh_of(kind, *shape), "model" if key_heads > 1 else None
    specs = P(None, "model"), P(None, None, keys), P(None, None, keys), P(None, keys), P("model"), P(keys), *[P()] * 3
    arguments = meshes.put(mesh, (*batch.arguments[:3], new, sinks, scales, *batch.arguments[3:]), specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(serve).lower(*arguments).compile()
        pool, actual = compiled(*arguments)
    assert not meshes.collectives(compiled)
    assert actual[0].sharding.is_equivalent_to(arguments[0].sharding, 3)
    assert pool.sharding.is_equivalent_to(arguments[1].sharding, 4)
    assert_matches(actual, batch.expected(sinks=sinks, k_scale=scales, v_scale=scales, score_mod=by_head))


@pytest.mark.slow
def test_each_device_may_serve_its_own_sequences(rng):
    mesh = meshes.mesh_of("explicit", 2, 2)
    batches = [Batch.random(rng, [30, 20], counts) for counts in ([3, 20], [22, 1])[: mesh.shape["data"]]]
    new = [
        np.concatenate([x[len(x) - n :] for x, n in zip(y, np.diff(b.starts), strict=True)])
        for b in batches
        for y in (b.keys, b.values)
    ]
    q, k_pages, v_pages, *tables = (np.concatenate(x) for x in zip(*(b.arguments for b in batches), strict=True))
    pool, tokens = P("data", None, "model"), P("data", "model")
    specs = pool, pool, tokens, tokens, tokens, *[P("data")] * 3
    arguments = meshes.put(
        mesh, (k_pages, v_pages, q, np.concatenate(new[::2]), np.concatenate(new[1::2]), *tables), specs
    )
    with jax.set_mesh(mesh):
        results = jax.jit(jax.shard_map(step, in_specs=specs, out_specs=(pool, pool, tokens)))(*arguments)[2]
    assert_matches(results, [np.concatenate(x) for x in zip(*(b.expected() for b in batches), strict=True)])


def test_a_pool_cannot_be_sharded_by_page(rng):
    batch = Batch.random(rng, [30, 50], [1, 20])
    check_refused(jbs.paged_attention, batch.arguments, (P(), P("data"), *[P()] * 4))


@pytest.mark.slow
def test_vmap_over_a_sharded_axis(rng):
    batches = [Batch.random(rng, [30, 20], counts) for counts in ([3, 20], [22, 1])]
    mesh, stacks = (
        meshes.mesh_of("explicit", 2, 1),
        [np.stack(x) for x in zip(*(b.arguments for b in batches), strict=True)],
    )
    with jax.set_mesh(mesh):
        attend = jax.jit(jax.vmap(lambda *x: jbs.paged_attention(*x, return_lse=True)))
        results = jax.device_get(attend(*meshes.put(mesh, stacks, [P("data")] * 6)))
    for index, batch in enumerate(batches):
        assert_matches([x[index] for x in results], batch.expected())


@pytest.mark.slow
def test_sharded_masks_and_new_tokens_are_gathered(rng):
    batch, sides = Batch.random(rng, [30, 20], [2, 20]), np.array([3, 9], np.int32)
    new = np.concatenate([batch.keys[0][-2:], batch.keys[1]])

    def serve(new, sides, stops, q, k_pages, *rest):
        mask = masks.window(sides) & masks.ranges(0, stops)
        return jbs.paged_attention(q, jbs.append_to_pages(k_pages, new, *rest[1:]), *rest, mask=mask, return_lse=True)

    mesh, specs = meshes.mesh_of("explicit", 2, 2), (P(None, "model"), P("data"), P("data"), *[P()] * 6)
    with jax.set_mesh(mesh):
        actual = jax.jit(serve)(*meshes.put(mesh, (new, sides, np.full(22, 27, np.int32), *batch.arguments), specs))
    assert_matches(actual, batch.expected(lambda b, h, i, j: (i - j <= sides[b]) & (j < 27)))


def test_an_eager_call_does_nothing_to_a_pool_outside_jit(rng):
    """Even a reshape would copy it."""
    batch = Batch.random(rng, [30, 20])
    program = jax.make_jaxpr(jbs.paged_attention)(*batch.arguments).jaxpr
    users = [eqn.primitive.name for eqn in program.eqns if any(x is program.invars[1] for x in eqn.invars)]
    assert users == ["jit"]
