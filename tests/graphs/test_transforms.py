"""Small blocks under JAX's transformations, on meshes, and with layouts that have overflowed or hold garbage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.graphs.inputs import skewed
from tests.rowwise.reference import dense_softmax
from tests.support import sharding
from tests.support.float64 import check_program
from tests.support.reference import Pattern
from tests.support.safety import SENTINELS, check_garbage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]


def layer(layout, h):
    """A graph attention layer."""
    return jbs.softmax(jbs.broadcast_add(h[..., 0], h[..., 1], layout).map(jnp.tanh)) @ h


def dense_layer(stored, h):
    return dense_softmax(jnp.tanh(h[..., :, None, 0] + h[..., None, :, 1]), stored) @ h


def loss(fn):
    return lambda h: jnp.sin(fn(h)).sum()


PROGRAMS = {
    "vmap of grad": lambda fn, h: jax.vmap(jax.grad(loss(fn)))(h),
    "grad of a checkpointed scan": lambda fn, h: jax.grad(
        loss(lambda h: jax.lax.scan(jax.checkpoint(lambda h, _: (fn(h), None)), h, length=2)[0])
    )(h),
    "jvp of grad": lambda fn, h: jax.jvp(jax.grad(loss(fn)), (h[0],), (h[1],)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_layer_in_a_program(rng, name, dynamic):
    pattern, h = skewed(rng, (6, 6), dynamic=dynamic), rng.normal(size=(2, 6, 2)).astype(np.float32)
    layout = pattern.layout
    check_program(PROGRAMS[name], lambda h: layer(layout, h), lambda h: dense_layer(pattern.entries, h), h, floor=0.25)


def test_vmap_over_graphs(rng):
    pattern, h = Pattern.random(rng, (3, 6, 6), 1, dynamic=True), rng.normal(size=(3, 6, 2)).astype(np.float32)
    layout, stored = pattern.layout, pattern.entries
    check_program(lambda fn, h: fn(h), lambda h: jax.vmap(layer)(layout, h), lambda h: dense_layer(stored, h), h)


@pytest.mark.once
def test_new_edges_do_not_recompile(rng):
    step, h = jax.jit(jax.grad(lambda h, layout: layer(layout, h).sum())), np.ones((6, 2), np.float32)
    for _ in range(2):
        step(h, jbs.Layout.from_mask(rng.random((6, 6)) < 0.5, 1, capacity=36))
    assert step._cache_size() == 1


RNG = np.random.default_rng(0)
X = Pattern.random(RNG, (*sharding.BATCH, 4, 4), 1, dynamic=True).sparse(sharding.normal(*sharding.BATCH, 4, 4))
H, EDGES = sharding.normal(*sharding.BATCH, 4, 2), skewed(RNG, (4, 4)).layout
ENDS = sharding.integers(4, *sharding.BATCH, 6)


def attend(h, layout, **options):
    return jbs.attention(*[h[..., None, :]] * 3, layout, **options)


ON_MESHES = {
    "a layer on one graph": (lambda h: layer(EDGES, h), H),
    "a wide layer": (jax.vmap(jax.vmap(lambda h: layer(EDGES, jnp.tile(h, 32)))), H),
    "a layer on many": (lambda x, h: layer(x.layout, h), X, H),
    "attention": (lambda h: attend(h, EDGES, alibi_slopes=np.ones(1), sinks=np.ones(1), softcap=3.0), H),
    "fused attention": (lambda h: attend(h, EDGES, alibi_slopes=np.ones(1)), H),
    "causal attention": (lambda x, h: attend(h, x.layout.reshape_batch((*x.shape[:-2], 1)), is_causal=True), X, H),
    "sums and diagonal": (lambda x: x.sum(-2) + x.mT.diagonal() + x.sum((-2, -1))[..., None], X),
    "sums on a shared layout": (lambda h: jbs.to_sparse(jnp.tile(h, 2), EDGES.with_capacity(16)).sum((-2, -1)), H),
    "to_jax": (lambda x: jbs.to_jax(x).data, X),
    "from_coordinates": (
        lambda values, ends: jbs.from_coordinates(values, ends, 3 - ends, shape=(4, 4), capacity=5).blocks,
        sharding.normal(*ENDS.shape),
        ENDS,
    ),
}


@pytest.mark.large
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", ON_MESHES)
def test_batch_axes_stay_sharded(name, kind):
    sharding.check_batch_axes(ON_MESHES[name], kind)


@pytest.mark.once
def test_a_layout_serves_one_mesh_after_another():
    layout, h = jbs.Layout.from_mask(np.eye(4, dtype=bool), 1), np.arange(8, dtype=np.float32).reshape(4, 2)
    for name in "ab":
        with jax.set_mesh(jax.make_mesh((1,), (name,))):
            np.testing.assert_allclose(jax.jit(lambda h: attend(h, layout))(h)[:, 0], h)


def gradient_of_blocks(x):
    pullback = jax.vjp(lambda blocks, wide: jbs.BlockSparse(blocks, x.layout) @ wide, x.blocks, jnp.ones((6, 64)))[1]
    return pullback(jnp.full((6, 64), 1 / 64))[0]


OPERATIONS = {
    "SpMM": lambda x, dense: x @ dense,
    "transposed SpMV": lambda x, dense: jbs.matmul(x, dense[..., :1], transpose_a=True),
    "gradients": lambda x, dense: jax.vmap(gradient_of_blocks)(x),
    "SDDMM": lambda x, dense: jbs.matmul(dense, dense, out_layout=x.layout).blocks,
    "SpGEMM": lambda x, dense: jbs.matmul(x, x, out_layout=x.layout).blocks,
    "column sums": lambda x, dense: x.sum(-2),
    "diagonal": lambda x, dense: x.diagonal(),
    "softmax": lambda x, dense: jbs.softmax(x).blocks,
}


def run(name, layout, dtype="float32"):
    x = jbs.BlockSparse(jnp.ones((2, layout.capacity, 1, 1), dtype), layout)
    return OPERATIONS[name](x, jnp.ones((2, 6, 6), dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in OPERATIONS]
    + [(name, "int32") for name in OPERATIONS if name not in ("gradients", "softmax")]
    + [("SpMM", "uint8")],
)
def test_an_overflowed_layout_poisons_its_own_matrix(name, dtype):
    masks = np.stack([np.ones((6, 6), bool), np.eye(6, dtype=bool)])
    lost, whole = np.asarray(jax.jit(lambda masks: run(name, jbs.Layout.from_mask(masks, 1, capacity=7), dtype))(masks))
    np.testing.assert_array_equal(lost, SENTINELS.get(dtype, np.nan))
    assert np.isin(whole, [0, 1, 6]).all() and whole.any()


@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_a_layout_leads_outside_no_buffer(rng, short_pieces, name):
    check_garbage(rng, jax.jit(lambda layout: [run(name, layout)]), skewed(rng, (2, 6, 6), dynamic=True).layout)


@pytest.mark.once
def test_a_broadcast_layout_outlives_the_donation_of_its_source():
    x = jbs.from_dense(jnp.eye(4), 1, capacity=4)
    stack = jbs.BlockSparse(jnp.stack([x.blocks] * 2), x.layout)
    jax.jit(lambda x: x * 2, donate_argnums=0)(x)
    np.testing.assert_array_equal(stack @ jnp.ones(4), 1)
