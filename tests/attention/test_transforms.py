"""Attention under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_rounded, probe, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import RandomMasks
from tests.support.jaxprs import equations
from tests.support.meshes import mesh
from tests.support.reference import Input, Pattern

SHAPE = (24, 24)
IDS = np.array([[0] * 9 + [1] * 15, [4] * 20 + [-1] * 4], np.int32)


def ours(q, k, v, bias, ids):
    return jbs.attention(q, k, v, masks.segments(ids), is_causal=True, bias=bias)


def reference(q, k, v, bias, ids):
    same = (ids[..., None, :, None] == ids[..., None, None, :]) & (ids[..., None, None, :] >= 0)
    return dense_attention(q, k, v, same & np.tri(24, dtype=bool), bias=bias)[0]


def check_transformed(rng, transformed, batches, ids=IDS, **options):
    """`transformed(fn)` takes q, k, v and a bias with those batch shapes, and `ids`."""
    qkv = [tokens(rng, SHAPE, batch=batch)[which] for which, batch in enumerate(batches[:3])]
    both = (lambda *arrays, fn=fn: transformed(fn)(*arrays, jnp.asarray(ids)) for fn in (ours, reference))
    check_rounded(*both, *qkv, Input.random(rng, (*batches[3], 2, *SHAPE)), **options)


@pytest.mark.slow
def test_eager(rng):
    check_transformed(rng, lambda fn: fn, [(2,)] * 4, transform=lambda fn: fn)


@pytest.mark.quick(axes=(0, None, None, None, None))
@pytest.mark.parametrize(
    "axes", [(0, 0, 0, None, 0), (0, None, None, None, None), (None, None, None, None, 0)], ids=str
)
def test_grad_of_vmap(rng, axes):
    batches = [() if axis is None else (2,) for axis in axes]
    check_transformed(rng, lambda fn: jax.vmap(fn, axes), batches, IDS if batches[4] else IDS[0])


@pytest.mark.slow
def test_vmap_of_grad(rng):
    def per_example(fn):
        def gradients(*arrays):
            inputs = jax.lax.stop_gradient(arrays)
            dk, dbias = jax.vmap(jax.grad(lambda *x: jnp.sin(fn(*x)).sum(), (1, 3)), (0, None, None, None, 0))(*inputs)
            return dk * dbias[:, 0, :, :1, None]

        return gradients

    check_transformed(rng, per_example, [(2,), (), (), ()])


@pytest.mark.slow
def test_jacobian(rng):
    def jacobian(fn):
        def of_values(*arrays):
            q, k, v, *rest = jax.lax.stop_gradient(arrays)
            return jax.jacrev(lambda k: fn(q, k, v, *rest)[-3:, 0, 0])(k)

        return of_values

    check_transformed(rng, jacobian, [()] * 4, IDS[0])


@pytest.mark.slow
def test_scan_and_checkpoint(rng):
    def stack(fn):
        layer = jax.checkpoint(lambda q, each: (q + fn(q, *each), None))
        return lambda q, *layers: jax.lax.scan(layer, q, layers)[0]

    with jax.checking_leaks():
        check_transformed(rng, stack, [(), (2,), (2,), (2,)])


@pytest.mark.thorough
def test_shard_map_with_a_replicated_bias(rng):
    def sharded(fn):
        specs = (*[jax.P("data")] * 3, jax.P(), jax.P("data"))
        return jax.shard_map(fn, mesh=mesh(), in_specs=specs, out_specs=jax.P("data")) if fn is ours else fn

    check_transformed(rng, sharded, [(2,), (2,), (2,), ()])


@pytest.mark.slow
def test_shard_map_over_the_queries_with_masks_built_inside(rng):
    def local(q, k, v):
        offset = jax.lax.axis_index("data") * len(q)
        mask = masks.from_fn(lambda i, j: (i + j) % 3 != 0, capacity=4) & masks.from_fn(lambda i, j: j <= i)
        layout = masks.causal().to_layout((len(q), 24), 16, q_offset=offset, capacity=4)
        return jbs.attention(q, k, v, mask & layout, q_offset=offset)

    sharded = jax.shard_map(local, mesh=mesh(), in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data"))
    visible = np.tri(24, dtype=bool) & (np.indices(SHAPE).sum(0) % 3 != 0)
    check_rounded(sharded, lambda *qkv: dense_attention(*qkv, visible)[0], *tokens(rng, SHAPE))


@pytest.mark.slow
def test_vmap_over_layouts(rng):
    pattern = Pattern.random(rng, (3, 40, 40), dynamic=True)
    check_rounded(
        lambda *qkv: jax.vmap(lambda layout: jbs.attention(*qkv, layout))(pattern.layout),
        lambda *qkv: dense_attention(*qkv, pattern.entries[:, None])[0],
        *tokens(rng, (40, 40)),
    )


@pytest.mark.slow
def test_64_bit_mode(rng):
    with jax.enable_x64():
        check_transformed(rng, lambda fn: fn, [(2,)] * 4, IDS.astype(np.int64))
        mask = masks.window(np.array(1)) & masks.from_fn(lambda i, j: j != 2) | masks.tokens(kv=np.arange(4) == 0)
        np.testing.assert_allclose(probe(4, mask=mask & masks.lengths(kv=4), q_offset=1), [0.5, 0.5, 1.5, 1.5])


@pytest.mark.once
def test_vmap_makes_no_gradient_per_example(rng):
    q, k, v = (x.operand for x in tokens(rng, SHAPE))

    def loss(k, v, bias):
        return jax.vmap(lambda q: ours(q, k, v, bias, IDS[0]))(jnp.stack([q] * 7)).sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(k, v, jnp.ones(SHAPE)).jaxpr
    _, backward = (e for e in equations(jaxpr) if e.primitive.name == "jbs")
    assert sorted(x.aval.size for x in backward.outvars) == [k.size, v.size, 24 * 24]


@pytest.mark.interpret
def test_new_mask_data_does_not_recompile(rng):
    traces, v = [], jnp.arange(40.0).reshape(40, 1, 1)

    @jax.jit
    def means(mask):
        traces.append(None)
        return jbs.attention(0 * v, v, v, mask).ravel()

    for _ in range(3):
        mask, visible = RandomMasks(rng, (40, 40))((("documents", "&", "lengths"), "|", "function"))
        expected = (visible * np.arange(40)).sum(-1) / np.maximum(visible.sum(-1), 1)
        np.testing.assert_allclose(means(mask), expected.ravel(), rtol=1e-5)
    assert len(traces) == 1


@pytest.mark.thorough
@pytest.mark.once
def test_the_scores_are_never_stored():
    def loss(q, ids):
        return jbs.attention(q, q, q, masks.segments(ids) & masks.window(256) | masks.tokens(kv=ids == 0)).sum()

    def temporaries(length):
        shapes = jax.ShapeDtypeStruct((length, 1, 16), jnp.float32), jax.ShapeDtypeStruct((length,), jnp.int32)
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**20) < 2**20 * 1024
