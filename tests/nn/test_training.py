"""The layers with the real Flax, Optax and Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jbs
from jbs.nn import EmbeddingBag, MoE, SparseLinear, attention_fn
from tests.support.meshes import assert_same
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("default_promotion")

RNG, WIDTH = np.random.default_rng(0), 48
X, Y = RNG.normal(size=(2, 20, WIDTH)).astype("f")
INDICES, OFFSETS = RNG.integers(30, size=60), np.arange(0, 61, 3)
ATTEND = attention_fn(jbs.masks.window(5))


def random_layout(seed):
    """Four of the nine blocks."""
    return jbs.layouts.top_k(jax.random.uniform(jax.random.key(seed), (3, 3)), 4, 16, per_row=False)


class Block(nnx.Module):
    def __init__(self, layout, rngs):
        # A bias on the keys has no gradient but rounding noise.
        self.attention = nnx.MultiHeadAttention(2, WIDTH, attention_fn=ATTEND, use_bias=False, decode=False, rngs=rngs)
        self.linear = SparseLinear(WIDTH, WIDTH, layout, rngs=rngs)
        self.experts = MoE(WIDTH, 16, 3, 2, rngs=rngs)

    def __call__(self, x):
        y, balance = self.experts(x + self.linear(self.attention(x)))
        return x + y, balance


class Model(nnx.Module):
    def __init__(self, seed):
        self.bag, self.block = EmbeddingBag(30, WIDTH, rngs=nnx.Rngs(seed)), Block(random_layout(seed), nnx.Rngs(seed))

    def __call__(self):
        y, balance = self.block(self.bag(INDICES, OFFSETS))
        return ((y - Y) ** 2).mean() + 0.01 * balance


ADAMW = optax.adamw(1e-2, weight_decay=0.1)


def with_adamw(model):
    return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def train(model, optimizer):
    loss, gradients = nnx.value_and_grad(Model.__call__)(model)
    optimizer.update(model, gradients)
    return loss


def entries_of(layer):
    return np.asarray(layer.weight.layout.to_mask()).repeat(16, 0).repeat(16, 1)


def test_adamw_moves_the_blocks_as_it_moves_a_masked_dense_weight():
    layer, optimizer = with_adamw(SparseLinear(WIDTH, WIDTH, random_layout(0), use_bias=False, rngs=nnx.Rngs(0)))
    stored, weight = entries_of(layer), np.asarray(jbs.to_dense(layer.weight), float)
    mean = square = 0

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: ((layer(X) - Y) ** 2).sum() / 2)(layer))

    for count in range(1, 5):
        step(layer, optimizer)
        gradient = stored * (X.T @ (X @ weight - Y))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight -= 1e-2 * (mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8) + 0.1 * weight)
    assert_close(jbs.to_dense(layer.weight), weight, 1e-4)


@pytest.mark.slow
@pytest.mark.xdist_group("training")
def test_every_parameter_trains():
    model, optimizer = with_adamw(Model(0))
    before, stored = jax.tree.map(np.array, nnx.state(model, nnx.Param)), entries_of(model.block.linear)
    losses = [float(train(model, optimizer)) for _ in range(5)]
    assert (np.diff(losses) < 0).all()
    assert jax.tree.all(jax.tree.map(lambda old, new: (old != new).any(), before, nnx.state(model, nnx.Param)))
    np.testing.assert_array_equal(entries_of(model.block.linear), stored)


@pytest.mark.slow
@pytest.mark.xdist_group("training")
def test_an_orbax_checkpoint_resumes_with_the_same_loss_and_pattern(tmp_path):
    first, second = with_adamw(Model(0)), with_adamw(Model(1))
    assert (entries_of(first[0].block.linear) != entries_of(second[0].block.linear)).any()
    train(*first)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(first))
        checkpointer.wait_until_finished()
        nnx.update(second, checkpointer.restore(tmp_path / "step", nnx.state(second)))
    np.testing.assert_array_equal(entries_of(second[0].block.linear), entries_of(first[0].block.linear))
    assert [train(*second) for _ in range(2)] == [train(*first) for _ in range(2)]


def test_flaxs_own_serialization_keeps_the_pattern():
    saved, fresh = (SparseLinear(WIDTH, WIDTH, random_layout(seed), rngs=nnx.Rngs(seed)) for seed in range(2))
    data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(saved)))
    nnx.update(fresh, serialization.msgpack_restore(data))
    np.testing.assert_array_equal(fresh(X), saved(X))


@pytest.mark.slow
def test_scan_and_remat_over_layers_with_their_own_patterns():
    layouts = [random_layout(seed) for seed in range(3)]
    stacked = nnx.vmap(lambda layout, key: Block(layout, nnx.Rngs(key)))(
        jax.tree.map(lambda *tables: jnp.stack(tables), *layouts), jax.random.split(jax.random.key(0), 3)
    )

    def scanned(blocks):
        layer = nnx.remat(lambda x, block: block(x))
        x, balances = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))(jnp.asarray(X), blocks)
        return (x**2).mean() + balances.sum()

    def unrolled(blocks):
        (graph, state), x, total = nnx.split(blocks), X, 0
        for depth in range(3):
            x, balance = nnx.merge(graph, jax.tree.map(lambda leaf, depth=depth: leaf[depth], state))(x)
            total += balance
        return (x**2).mean() + total

    assert_same(*(nnx.jit(nnx.value_and_grad(fn))(stacked) for fn in (scanned, unrolled)))
    np.testing.assert_array_equal(stacked.linear.weight.layout.to_mask(), [x.to_mask() for x in layouts])


@pytest.mark.slow
def test_prune_and_regrow_moves_the_weights_and_adams_state_without_recompiling():
    layer, optimizer = with_adamw(SparseLinear(WIDTH, WIDTH, random_layout(0), rngs=nnx.Rngs(0)))
    adam, traces, patterns = optimizer.opt_state[0], [], set()

    @nnx.jit
    def step(layer, optimizer):
        traces.append("step")
        optimizer.update(layer, nnx.grad(lambda layer: ((layer(X) - Y) ** 2).mean())(layer))

    @nnx.jit
    def regrow(layer, optimizer, key):
        """Swaps the weakest block for a random absent one."""
        traces.append("regrow")
        norms, is_stored = jbs.block_norms(layer.weight), layer.weight.layout.to_mask()
        kept = jbs.layouts.top_k(jnp.where(is_stored, norms, -jnp.inf), 3, 16, per_row=False).to_mask()
        scores = jnp.where(kept, 2, jnp.where(is_stored, -1, jax.random.uniform(key, (3, 3))))
        adam = optimizer.opt_state[0]
        layer.relayout(jbs.layouts.top_k(scores, 4, 16, per_row=False), adam.mu["kernel"], adam.nu["kernel"])

    def dense():
        variables = layer.kernel, adam.mu["kernel"], adam.nu["kernel"]
        return np.stack([jbs.to_dense(jbs.BlockSparse(x[...], layer.weight.layout)) for x in variables])

    for seed in range(4):
        step(layer, optimizer)
        before, stored = dense(), entries_of(layer)
        assert (before[:, stored] != 0).all()
        regrow(layer, optimizer, jax.random.key(seed))
        assert (stored & ~entries_of(layer)).sum() == (entries_of(layer) & ~stored).sum() == 16 * 16
        np.testing.assert_array_equal(dense(), before * entries_of(layer))
        patterns.add(entries_of(layer).tobytes())
    assert traces == ["step", "regrow"] and len(patterns) > 2
