"""Whole training steps on a GPU, with their layers or steps scanned and unrolled, against their dense references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jbs
from jbs import embedding, masks
from jbs.core import device
from tests.embedding.reference import adagrad
from tests.programs.contexts import kernels_in

pytestmark = pytest.mark.gpu

LAYERS, WIDTH, VOCABULARY = 3, 1024, 512
FORMS = {"scanned": (1, False), "scanned with checkpoint": (1, True), "unrolled": (True, False)}
HALF = {"dtype": jnp.bfloat16}
LAYOUT = jbs.layouts.random(jax.random.key(0), (WIDTH, 2 * WIDTH), 128, 0.5)


class Block(nnx.Module):
    def __init__(self, is_dense, rngs):
        attend = nnx.dot_product_attention if is_dense else jbs.nn.attention_fn(masks.causal())
        self.attention = nnx.MultiHeadAttention(8, WIDTH, attention_fn=attend, decode=False, rngs=rngs, **HALF)
        self.up = jbs.nn.SparseLinear(WIDTH, 2 * WIDTH, LAYOUT, rngs=rngs, **HALF)
        self.down, self.is_dense = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs, **HALF), is_dense

    def __call__(self, x, ids):
        mask = jnp.tril(ids[:, None, :, None] == ids[:, None, None]) if self.is_dense else masks.segments(ids)
        x += self.attention(jax.nn.standardize(x), mask=mask)
        if not self.is_dense:
            return x + self.down(jax.nn.gelu(self.up(x))), 0.0
        weight = jnp.zeros((*LAYOUT.grid, 128, 128)).at[LAYOUT.coordinates].set(self.up.kernel[...])
        hidden = x @ weight.swapaxes(1, 2).reshape(LAYOUT.shape).astype(x.dtype) + self.up.bias[...].astype(x.dtype)
        return x + self.down(jax.nn.gelu(hidden)), 0.0


class Experts(nnx.Module):
    """Its router reads the tokens' ids, so that rounding cannot send the reference's tokens elsewhere."""

    def __init__(self, is_dense, rngs):
        self.moe, self.is_dense = jbs.nn.MoE(WIDTH, WIDTH, num_experts=10, top_k=2, rngs=rngs, **HALF), is_dense

    def __call__(self, x, ids):
        features = jax.nn.one_hot((ids * 97 + jnp.arange(ids.shape[-1])) % WIDTH, WIDTH) * 30
        with jbs.use_backend("xla" if self.is_dense else jbs.current_backend()):
            experts, weights, balance = self.moe.route(features)
        if not self.is_dense:
            return x + self.moe.mix(jax.nn.standardize(x), experts, weights), balance
        gate, up, down = (w[...].astype(x.dtype) for w in (self.moe.gate, self.moe.up, self.moe.down))
        shares, tokens = (jax.nn.one_hot(experts, 10) * weights[..., None]).sum(-2), jax.nn.standardize(x)
        mixed = sum(shares[..., [n]] * (jax.nn.silu(tokens @ gate[n]) * (tokens @ up[n]) @ down[n]) for n in range(10))
        return x + mixed.astype(x.dtype), balance


class Model(nnx.Module):
    def __init__(self, layer, is_dense, rngs):
        self.embed, self.is_dense = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs, **HALF), is_dense
        self.layers = nnx.vmap(lambda key: layer(is_dense, nnx.Rngs(key)))(jax.random.split(rngs(), LAYERS))

    def loss(self, tokens, ids, unroll, recomputes):
        def through(x, layer):
            return layer(x, ids)

        scan = nnx.scan(nnx.remat(through) if recomputes else through, unroll=unroll)
        x, balance = scan(self.embed(tokens[:, :-1]) * 32, self.layers)
        logits, labels = self.embed.attend(x), tokens[:, 1:]
        if self.is_dense:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
        else:
            losses = -jbs.selective_log_softmax(logits, labels, dtype=jnp.float32)
        return losses.mean() + 0.01 * balance.sum()


def model_step(layer, is_dense, *form):
    """A step of SGD, from the state and a batch to the loss and the new state, and its arguments."""
    model, rng = Model(layer, is_dense, nnx.Rngs(0)), np.random.default_rng(0)
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)))

    def step(state, tokens, ids):
        model, optimizer = nnx.merge(graph, state, copy=True)
        loss, gradients = nnx.value_and_grad(lambda model: model.loss(tokens, ids, *form))(model)
        optimizer.update(model, gradients)
        return loss, nnx.state((model, optimizer))

    tokens, ids = rng.integers(VOCABULARY, size=(16, 1025)), np.cumsum(rng.random((16, 1024)) < 1 / 200, -1)
    return step, (state, jnp.asarray(tokens), jnp.asarray(ids))


HEIGHTS, BAGS, BAG = (30_000, 500), 1024, 8


def recommender_steps(is_dense, unroll, recomputes):
    """Some steps of Adagrad on two tables, and of SGD on a head."""
    optimizer, rng = embedding.rowwise_adagrad(0.05), np.random.default_rng(0)

    def loss_of(pooled, head, labels):
        return optax.sigmoid_binary_cross_entropy(jnp.tanh(pooled) @ head, labels).sum()

    def sparse(tables, state, head, indices, labels):
        request = embedding.Request.from_padded(indices)
        loss, (cotangent, gradient) = jax.value_and_grad(jax.checkpoint(loss_of) if recomputes else loss_of, (0, 1))(
            embedding.lookup(tables, request), head, labels
        )
        return loss, *optimizer.update(tables, state, request, cotangent), gradient

    def dense(tables, state, head, indices, labels):
        def whole(arrays, head):
            return loss_of(jnp.hstack([x[own].sum(1) for x, own in zip(arrays, indices, strict=True)]), head, labels)

        loss, (gradients, gradient) = jax.value_and_grad(whole, (0, 1))(tables.arrays, head)
        arrays, sums = zip(*map(functools.partial(adagrad, lr=0.05), tables.arrays, state.sums, gradients), strict=True)
        return loss, embedding.Tables.from_arrays(arrays), embedding.OptimizerState(state.steps + 1, sums), gradient

    def one(carry, batch):
        loss, tables, state, gradient = (dense if is_dense else sparse)(*carry, *batch)
        return (tables, state, carry[2] - gradient / BAGS), loss

    def steps(state, *batches):
        state, losses = jax.lax.scan(one, state, batches, unroll=unroll)
        return losses.mean(), state

    tables = embedding.Tables.from_arrays([jnp.asarray(rng.normal(size=(n, 128)) / 4) for n in HEIGHTS])
    indices = np.stack([rng.integers(n, size=(LAYERS, BAGS, BAG)) for n in HEIGHTS], 1)
    state = tables, optimizer.init(tables), jnp.asarray(rng.normal(size=256) / 16)
    return steps, (state, jnp.asarray(indices), jnp.asarray(rng.random((LAYERS, BAGS)) < 0.5, jnp.float32))


# Each model's step, some of the kernels that it must take, and the error allowed in each array's change.
MODELS = {
    "transformer": (
        functools.partial(model_step, Block),
        {"hopper_attention", "hopper_attention_dkv", "hopper_spmm"},
        0.05,
    ),
    "MoE": (functools.partial(model_step, Experts), {"hopper_ragged_dot", "hopper_ragged_dot_dw"}, 0.05),
    "recommender": (recommender_steps, {"lookup", "row_sums"}, 1e-3),
}


def run(name, is_dense, form):
    """The loss, the change in each floating array of the state, and the kernels."""
    step, (state, *batch) = MODELS[name][0](is_dense, *form)
    before = jax.device_get(jax.tree.map(jnp.copy, state))
    lowered = jax.jit(step, donate_argnums=0).lower(state, *batch)
    loss, after = jax.device_get(lowered.compile()(state, *batch))
    changes = jax.tree.leaves_with_path(jax.tree.map(np.subtract, after, before))
    return loss, {jax.tree_util.keystr(path): x for path, x in changes if x.dtype.kind == "f"}, kernels_in(lowered)


@functools.cache
def reference(name):
    """It is checkpointed to take a quarter of the memory, since all the workers share one GPU."""
    return run(name, True, FORMS["scanned with checkpoint"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODELS])
def test_a_training_step(name, form):
    (loss, changes, kernels), (expected_loss, expected, none) = run(name, False, FORMS[form]), reference(name)
    _, needed, tolerance = MODELS[name]
    assert not none
    assert needed <= kernels or not device.attached().is_hopper
    np.testing.assert_allclose(loss, expected_loss, rtol=tolerance / 10)
    for path, change in changes.items():
        if "['key']['bias']" in path:  # The softmax ignores it, so its gradient is only rounding.
            continue
        axes = tuple(range("layers" in path, change.ndim))  # layer by layer
        error, size = (np.sqrt(np.square(x).sum(axes)) for x in (change - expected[path], expected[path]))
        assert (error < tolerance * size).all(), (path, error / size)
