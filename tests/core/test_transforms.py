"""The rules that all operations share, on a chain that runs through each of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jbs
from tests.rowwise.reference import dense_softmax
from tests.support.jaxprs import equations
from tests.support.meshes import mesh
from tests.support.reference import Input, Pattern, assert_close, check

BAND = Pattern(np.array([[1, 0], [1, 1]], bool), (16, 16), (24, 24))


def layer(x, w):
    """`[..., 24, 32]` inputs and a sparse 32 x 32 weight."""
    h = x @ w
    scores = jbs.matmul(h, x, transpose_b=True, out_layout=BAND.layout) / 16
    weights = jbs.softmax(scores, where=jbs.masks.causal())
    return jbs.to_dense(jbs.to_sparse(x[..., :24], BAND.layout) @ weights.mT) @ x / 8


def dense_layer(x, w):
    weights = dense_softmax((x @ w) @ x.mT / 16, BAND.entries & np.tri(24, dtype=bool))
    return (x[..., :24] * BAND.entries) @ weights.mT @ x / 8


TARGETS = np.random.default_rng(0).integers(0, 32, (32, 32), np.int32)
FULL = jbs.Layout.full((32, 32), 16)


def shuffle(x, w):
    """Runs the row, indexing and rearranging operations on the same inputs as `layer`."""
    index = jbs.to_sparse(TARGETS, FULL)
    h = jbs.scatter(jbs.row_add(jbs.gather(w, index, -2), x[0]), index, -1, FULL)
    h = jbs.merge(jbs.split(jbs.tile(jbs.add_stored(h, jnp.outer(x[1], x[2])), (1, 2)), 4, -2), -2)
    return jbs.row_max(h) * jbs.row_sum(h) / 64


def dense_shuffle(x, w):
    h = jnp.take_along_axis(w, TARGETS, -2) + x[0, :, None]
    h = jnp.tile(jnp.zeros_like(h).at[np.arange(32)[:, None], TARGETS].add(h) + jnp.outer(x[1], x[2]), (1, 2))
    return h.max(-1) * h.sum(-1) / 64


def inputs(rng, x_batch, w_batch=(), layout_batch=(), dynamic=False):
    pattern = Pattern.random(rng, (*layout_batch, 32, 32), dynamic=dynamic)
    return Input.random(rng, (*x_batch, 24, 32)), Input.random(rng, (*w_batch, 32, 32), pattern)


@pytest.mark.quick(dynamic=False)
def test_eager(rng, dynamic):
    check(layer, dense_layer, *inputs(rng, (2,), dynamic=dynamic), transform=lambda fn: fn)


@pytest.mark.thorough
@pytest.mark.quick(dynamic=True)
def test_grad_of_vmap_with_a_shared_weight(rng, dynamic):
    check(jax.vmap(layer, (0, None)), dense_layer, *inputs(rng, (3,), dynamic=dynamic))


@pytest.mark.quick(dynamic=True)
def test_shuffling_with_a_shared_weight(rng, dynamic):
    check(*(jax.vmap(fn, (0, None)) for fn in (shuffle, dense_shuffle)), *inputs(rng, (2,), dynamic=dynamic))


def test_shuffling_mapped_layouts_under_shard_map(rng):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    sharded = jax.shard_map(jax.vmap(shuffle, (None, 0)), mesh=mesh(), **specs)
    check(sharded, jax.vmap(dense_shuffle, (None, 0)), *inputs(rng, (), (2,), (2,), True))


@pytest.mark.thorough
def test_second_derivative_of_shuffling(rng):
    check(*(jax.grad(lambda x, w, fn=fn: fn(x, w).sum()) for fn in (shuffle, dense_shuffle)), *inputs(rng, ()))


@pytest.mark.thorough
def test_vmap_over_weights_and_their_layouts(rng):
    check(
        jax.vmap(layer, (None, 0)), lambda x, w: dense_layer(jnp.stack([x] * 2), w), *inputs(rng, (), (2,), (2,), True)
    )


@pytest.mark.thorough
def test_nested_vmap_along_inner_axes(rng):
    mapped = jax.vmap(jax.vmap(layer, (None, 0)), (2, None), 1)
    x, w = Input.random(rng, (24, 32, 3)), inputs(rng, (), (2,))[1]
    check(mapped, lambda x, w: dense_layer(jnp.moveaxis(x, 2, 0)[None], w[:, None]), x, w)


@pytest.mark.slow
def test_vmap_of_grad(rng):
    def per_example(fn):
        return jax.vmap(jax.grad(lambda x, w: jnp.sin(fn(x, w)).sum()), (0, None))

    check(per_example(layer), per_example(dense_layer), *inputs(rng, (2,)), tolerance=1e-4)


def test_vmap_over_layouts_alone(rng):
    pattern = Pattern(np.array([[[1, 0], [1, 0]], [[0, 1], [1, 0]]], bool), (16, 16), (32, 32), capacity=2)
    layouts, x = pattern.layout, Input.random(rng, (32, 8))

    def apply_each(blocks, x):
        return jax.vmap(lambda layout: jbs.BlockSparse(blocks, layout) @ x)(layouts)

    def reference(blocks, x):
        return jnp.stack([jnp.vstack([blocks[0] @ x[start : start + 16], blocks[1] @ x[:16]]) for start in (0, 16)])

    check(apply_each, reference, Input.random(rng, (2, 16, 16)), x)


def test_vmap_over_vectors(rng):
    w, vectors = inputs(rng, ())[1], Input.random(rng, (5, 32))
    check(jax.vmap(lambda v, w: (w @ v) + (v @ w), (0, None)), lambda v, w: v @ w.T + v @ w, vectors, w)


def test_vmap_beside_a_static_layout_with_a_batch(rng):
    x, w = inputs(rng, (3,), (2,), (2,))
    check(lambda x, w: jax.vmap(lambda x: x @ w)(x), lambda x, w: x[:, None] @ w, x, w)


def test_scan_and_checkpoint(rng):
    def stack(fn):
        return lambda x, w: jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(fn(x, w)), None)), x, w)[0]

    check(stack(layer), stack(dense_layer), *inputs(rng, (), (2,), (2,), dynamic=True))


@pytest.mark.thorough
def test_grad_of_vmap_of_jit_of_cond(rng):
    def branch(fn):
        return jax.vmap(jax.jit(lambda x, w: jax.lax.cond(x[0, 0] > 0, fn, lambda x, w: x, x, w)), (0, None))

    check(branch(layer), branch(dense_layer), *inputs(rng, (3,)))


def test_third_derivative_of_a_product(rng):
    def third(to_dense):
        def loss(x, w):
            return jnp.sin(x @ w / 4).sum()

        def norm(x, w):
            return jnp.square(to_dense(jax.grad(loss, 1)(x, w))).sum()

        return jax.grad(norm)

    x, w = inputs(rng, (2,))
    check(third(jbs.to_dense), third(lambda g: g * w.pattern.entries), x, w, tolerance=1e-4)


@pytest.mark.thorough
@pytest.mark.quick(dynamic=False, transform=jax.jit)
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_shard_map_with_a_replicated_weight(rng, dynamic, transform):
    sharded = jax.shard_map(layer, mesh=mesh(), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    if transform is not jax.jit:  # Eager shard_map compiles every small step, so keep to one product.
        sharded = jax.shard_map(jbs.matmul, mesh=mesh(), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    reference = dense_layer if transform is jax.jit else jnp.matmul
    check(sharded, reference, *inputs(rng, (2,), dynamic=dynamic), transform=transform)


@pytest.mark.slow
def test_shard_map_around_vmap_with_layouts_built_inside(rng):
    def pruned(x, w):
        layout = jbs.layouts.top_k(x[:2, :2], 1, 16) | jbs.Layout.from_mask([[1, 0], [0, 0]], 16, capacity=1)
        return x @ (jbs.to_sparse(w, layout) * x[0]).map(jnp.sin)

    def reference(x, w):
        mask = (x[:2, :2] == x[:2, :2].max(-1, keepdims=True)).at[0, 0].set(True)
        return x @ jnp.sin(jnp.where(mask.repeat(16, 0).repeat(16, 1), w, 0) * x[0])

    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    sharded = jax.shard_map(jax.vmap(pruned, (0, None)), mesh=mesh(), **specs)
    check(sharded, jax.vmap(reference, (0, None)), Input.random(rng, (4, 8, 32)), Input.random(rng, (32, 32)))


@pytest.mark.once
def test_shard_map_on_an_explicit_mesh(rng):
    x, w = inputs(rng, (2,))
    with jax.set_mesh(mesh(AxisType.Explicit)):
        split = jax.device_put(x.values, jax.P("data"))
        result = jax.jit(jax.shard_map(jbs.matmul, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")))(
            split, w.operand
        )
    assert_close(result, x.values.astype(float) @ (w.values * w.pattern.entries))


@pytest.mark.once
def test_vmap_is_one_launch_and_makes_no_gradient_per_example(rng):
    w, xs = inputs(rng, ())[1].operand, jnp.ones((7, 24, 32))
    layouts = Pattern.random(rng, (7, 32, 32), dynamic=True).layout

    def shared_blocks(w):
        return jax.vmap(lambda x: x @ w)(xs).sum()

    def shared_dense(w):
        return jax.vmap(lambda layout: jbs.to_sparse(w, layout).blocks)(layouts).sum()

    for loss, weight in ((shared_blocks, w), (shared_dense, jnp.ones((32, 32)))):
        calls = [e for e in equations(jax.make_jaxpr(jax.grad(loss))(weight).jaxpr) if e.primitive.name == "jbs"]
        assert len(calls) == 2
        assert calls[1].outvars[0].aval.size == jax.tree.leaves(weight)[0].size


def test_a_new_dynamic_pattern_does_not_recompile(rng):
    traces = []

    @jax.jit
    def step(mask, dense):
        traces.append(None)
        return jbs.to_sparse(dense, jbs.Layout.from_mask(mask, 16, capacity=9)) @ dense

    dense = rng.normal(size=(48, 48)).astype(np.float32)
    for _ in range(3):
        pattern = Pattern.random(rng, (48, 48))
        assert_close(step(pattern.mask, dense), (dense * pattern.entries).astype(float) @ dense)
    assert len(traces) == 1


def test_optax_trains_a_static_block_sparse(rng):
    pattern = Pattern.random(rng, (32, 32))
    x, w = Input.random(rng, (16, 32)).operand, jbs.to_sparse(jnp.zeros((32, 32)), pattern.layout)
    target = x @ Input.random(rng, (32, 32), pattern).operand
    optimizer = optax.adamw(0.1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(w, state):
        loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w - target).mean())(w)
        updates, state = optimizer.update(gradient, state, w)
        return optax.apply_updates(w, updates), state, loss

    state, losses = optimizer.init(w), []
    with jax.numpy_dtype_promotion("standard"):
        for _ in range(12):
            w, state, loss = step(w, state)
            losses.append(float(loss))
    assert w.layout == pattern.layout
    assert losses[-1] < losses[0] / 4


@pytest.mark.thorough
def test_64_bit_mode(rng):
    with jax.enable_x64():
        check(layer, dense_layer, *inputs(rng, (2,), dynamic=True))


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_layouts_from_concrete_values_inside_shard_map(transform):
    key, eye = jax.random.key(0), np.eye(32, dtype=np.float32)

    def per_device(x):
        own = jbs.layouts.random(jax.random.fold_in(key, jax.lax.axis_index("data")), (32, 32), 16, 0.25, capacity=1)
        shared = [jbs.layouts.random(key, (32, 32), 16, 0.5, capacity=capacity) for capacity in (None, 3)]
        layouts = (own, *shared, jbs.from_dense(eye, 16).layout)
        return jnp.stack([jbs.to_dense(jbs.to_sparse(x > 0, layout)).sum((1, 2)) for layout in layouts], axis=1)

    jax.clear_caches()
    with jax.set_mesh(mesh()):
        sharded = transform(jax.shard_map(per_device, in_specs=jax.P("data"), out_specs=jax.P("data")))
        counts = sharded(jax.device_put(np.ones((2, 32, 32), np.float32), jax.P("data")))
    np.testing.assert_array_equal(counts, [[256, 512, 512, 512]] * 2)
