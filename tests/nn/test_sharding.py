"""The layers on a mesh, and the docs' recipe for sharded tables."""

import contextlib

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jbs
from jbs import embedding
from jbs.nn import EmbeddingBag, MoE, SparseLinear, attention_fn
from tests.embedding.reference import Case, adagrad
from tests.nn.reference import EXPERT_PARAMS, dense_moe, params_of, with_params
from tests.support.meshes import MOVES, assert_same, check_sharded, collectives, mesh_of, on_mesh, put
from tests.support.reference import Input, assert_close, check
from tests.support.sharding import integers, normal

P, WIDTH = jax.P, 32
BAND = jbs.layouts.banded((WIDTH, WIDTH), 16, 1, 0)
pytestmark = pytest.mark.parametrize("kind", ["auto", "explicit"])


def check_layer(kind, layer, args, spec, param_specs=None, **options):
    """The parameters are whole on every device, but for `param_specs`."""
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def call(*arrays):
        values = dict(zip(params, arrays, strict=False))
        return with_params(nnx.merge(graph, params, rest), **values)(*arrays[len(params) :])

    specs = [(param_specs or {}).get(name, P()) for name in params] + [spec] * len(args)
    check_sharded(mesh_of(kind), call, [*jax.tree.leaves(params), *args], specs, spec, **options)


@pytest.mark.quick(kind="explicit")
def test_sparse_linear(kind):
    check_layer(kind, SparseLinear(WIDTH, WIDTH, BAND, rngs=nnx.Rngs(0)), [normal(4, 6, WIDTH)], P("data", "model"))


@pytest.mark.slow
def test_weights_that_are_stored_sharded_are_gathered(kind):
    x, stored = normal(4, 6, WIDTH), P(None, "data")
    linear, experts = SparseLinear(WIDTH, WIDTH, BAND, rngs=nnx.Rngs(0)), MoE(WIDTH, 8, 4, 2, rngs=nnx.Rngs(0))
    check_layer(kind, linear, [x], P("data"), {"kernel": stored, "bias": P("data")}, allowed=MOVES)
    check_layer(kind, experts, [x], P("data"), dict.fromkeys(EXPERT_PARAMS[1:], stored), allowed=MOVES)


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
def test_a_sharded_layer_moves_to_a_new_pattern_and_is_restored_into_an_abstract_one(kind, tmp_path):
    def build():
        return SparseLinear(WIDTH, WIDTH, BAND, kernel_metadata={"out_sharding": (None, "data")}, rngs=nnx.Rngs(0))

    with jax.set_mesh(mesh_of(kind)), ocp.StandardCheckpointer() as checkpointer:
        layer, x = build(), np.eye(WIDTH, dtype="f")
        stored, expected = layer.kernel.sharding, np.asarray(layer(x), float) * np.kron(np.eye(2), np.ones((16, 16)))
        layer.relayout(BAND.T)
        assert kind == "auto" or layer.kernel.sharding.is_equivalent_to(stored, 3)
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        graph, state = nnx.get_abstract_model(build, mesh_of(kind))
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", state))
        assert_close(restored(x), expected)


@pytest.mark.thorough
@pytest.mark.quick(kind="auto")
def test_embedding_bag(kind):
    check_layer(kind, EmbeddingBag(9, 4, rngs=nnx.Rngs(0)), [integers(9, 4, 6), np.sort(integers(7, 4, 3))], P("data"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "spec"),
    [((4, 6), P("data")), ((16,), P(("data", "model"))), ((4, 6), P("data", "model")), ((1, 16), P(None, "data"))],
    ids=["batch", "flat", "both", "sequence"],
)
def test_each_device_sorts_its_own_tokens_by_expert(kind, shape, spec):
    check_layer(kind, MoE(8, 16, 4, 2, rngs=nnx.Rngs(0)), [normal(*shape, 8)], spec)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_a_model_trains_on_a_mesh_as_on_one_device(kind):
    class Model(nnx.Module):
        def __init__(self, rngs):
            attend = attention_fn(jbs.masks.causal())
            self.attention = nnx.MultiHeadAttention(2, WIDTH, attention_fn=attend, decode=False, rngs=rngs)
            self.linear, self.experts = SparseLinear(WIDTH, WIDTH, BAND, rngs=rngs), MoE(WIDTH, 8, 4, 2, rngs=rngs)

    def step(model, optimizer, x, ids):
        def loss(model):
            y, balance = model.experts(model.linear(model.attention(x, mask=jbs.masks.segments(ids))))
            return (y**2).mean() + balance

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    def train(batch):
        model = Model(nnx.Rngs(0))
        optimizer, jitted = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), nnx.jit(step)
        losses = [jitted(model, optimizer, *batch) for _ in range(2)]
        return losses, collectives(jitted.lower(model, optimizer, *batch).compile())

    mesh, batch = mesh_of(kind), [normal(4, 12, WIDTH), np.sort(integers(2, 4, 12))]
    expected, _ = train(batch)
    with jax.set_mesh(mesh):
        actual, used = train(put(mesh, batch, [P("data")] * 2))
    assert_same(actual, expected)
    assert not used & MOVES


@pytest.mark.thorough
@pytest.mark.quick(kind="explicit", stored="sharded")
@pytest.mark.parametrize("stored", ["sharded", "whole"])
def test_experts_inside_shard_map(rng, kind, stored):
    mesh, tokens = mesh_of(kind), P(("data", "model"))
    layer = MoE(8, 16, 6, 2, rngs=nnx.Rngs(0), axis_name="model", load_axis_name=("data", "model"))
    specs = (tokens, P(), *[P("model") if stored == "sharded" else P()] * 3)

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=(tokens, P()))
    def own(x, *params):
        return with_params(layer, **dict(zip(EXPERT_PARAMS, params, strict=True)))(x)

    def call(*arrays):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return sum(own(*put(mesh, arrays, specs)))

    inputs = Input.random(rng, (8, 5, 8)), *params_of(layer, EXPERT_PARAMS)
    transform = on_mesh(mesh, specs, tokens, allowed={"all-to-all"})
    check(call, lambda *arrays: sum(dense_moe(*arrays, 2)), *inputs, transform=transform)


@pytest.mark.slow
def test_biases_padding_and_rebalancing_inside_shard_map(kind):
    mesh, axes = mesh_of(kind), ("model", "data")
    x, mask, biases = normal(8, 5, 8), integers(4, 8, 5) > 0, (normal(8, 16), normal(8, 8))

    def build(**options):
        layer = MoE(8, 16, 8, 2, use_bias=True, use_balancing_bias=True, shared_features=4, rngs=nnx.Rngs(0), **options)
        layer.up_bias[...], layer.down_bias[...] = biases
        return layer

    def step(layer, x, mask):
        layer = nnx.clone(layer)
        layer.rebalance(layer.route(x, mask)[0], rate=0.1)
        return *layer(x, mask), layer.balancing_bias[...]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(axes), P(axes)), out_specs=(P(axes), P(), P()))
    args = put(mesh, [build(axis_name=axes), x, mask], [P(), P(axes), P(axes)])
    assert_same(jax.jit(mapped)(*args), jax.jit(step)(build(), x, mask))


@pytest.mark.slow
def test_the_balance_loss_of_tokens_that_an_axis_repeats(kind):
    mesh, x = mesh_of(kind), normal(8, 8)
    layers = [MoE(8, 16, 4, 2, rngs=nnx.Rngs(0), load_axis_name=axes) for axes in (("data", "model"), None)]
    mapped = jax.shard_map(lambda layer, x: layer.route(x)[2], mesh=mesh, in_specs=(P(), P("model")), out_specs=P())
    assert_same(jax.jit(mapped)(*put(mesh, [layers[0], x], [P(), P("model")])), layers[1].route(x)[2])


@pytest.mark.once
@pytest.mark.parametrize(
    ("count", "spec", "message"), [(3, P(), "must divide num_experts, 3"), (8, P("data"), "along axis_name alone")]
)
def test_experts_that_the_axis_does_not_divide_are_refused(kind, count, spec, message):
    if (mesh := mesh_of(kind)).size == 1:
        pytest.skip("needs several devices")
    layer = MoE(8, 16, count, 2, rngs=nnx.Rngs(0), axis_name="model")

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=P(("data", "model")))
    def own(up):
        return with_params(layer, up=up)(normal(2, 8))[0]

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(own, *put(mesh, [layer.up[...]], [spec]))


@pytest.mark.slow
def test_the_hidden_axis_of_experts_sharded(kind):
    hidden = {"gate": P(None, None, "model"), "up": P(None, None, "model"), "down": P(None, "model")}
    check_layer(kind, MoE(8, 16, 4, 2, rngs=nnx.Rngs(0)), [normal(4, 6, 8)], P("data"), hidden)


@pytest.mark.thorough
@pytest.mark.quick(kind="explicit")
def test_sharded_experts_need_tokens_that_are_sharded_alike(kind):
    layer, specs = MoE(8, 16, 4, 2, rngs=nnx.Rngs(0)), dict.fromkeys(EXPERT_PARAMS[1:], P("model"))
    is_refused = kind == "explicit" and mesh_of(kind).size > 1
    with pytest.raises(ValueError, match="'model', so the tokens must") if is_refused else contextlib.nullcontext():
        check_layer(kind, layer, [normal(4, 6, 8)], P("data"), specs, allowed=MOVES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "spec"), [((4, 6), P("data", "model")), ((8, 300), P(("model", "data")))], ids=["few", "many"]
)
def test_sharded_experts_stay_on_explicit_axes_and_are_gathered_on_auto_axes(kind, shape, spec):
    layer = MoE(8, 16, 4, 2, use_bias=True, rngs=nnx.Rngs(0))
    specs = dict.fromkeys([*EXPERT_PARAMS[1:], "gate_bias", "up_bias", "down_bias"], P("model"))
    check_layer(kind, layer, [normal(*shape, 8)], spec, specs, allowed=MOVES if kind == "auto" else {"all-to-all"})


BAGS = Case([(16, 4)], [0], [4], np.array([9, 0, 3, -1, 15, 3, 16, 8, 9]), np.array([0, 4, 4, 7, 9]))


def own_request(table):
    return embedding.Request(BAGS.indices - jax.lax.axis_index("data") * len(table), BAGS.offsets)


@pytest.mark.quick(kind="auto")
def test_a_table_sharded_by_rows(rng, kind):
    mesh = mesh_of(kind)

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P())
    def look_up(table):
        return jax.lax.psum(embedding.lookup(embedding.Tables.from_arrays([table]), own_request(table)), "data")

    check(
        lambda table: look_up(*put(mesh, [table], [P("data")])),
        lambda table: BAGS.reference(None, table),
        Input.random(rng, (16, 4)),
        transform=on_mesh(mesh, [P("data")], P()),
    )


@pytest.mark.quick(kind="auto")
def test_a_step_on_a_table_sharded_by_rows_needs_no_collective(kind):
    mesh, optimizer = mesh_of(kind), embedding.rowwise_adagrad(0.1, 1)
    table, cotangent = normal(16, 4), normal(4, 4)

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    def step(table, cotangent):
        tables = embedding.Tables.from_arrays([table])
        return optimizer.update(tables, optimizer.init(tables), own_request(table), cotangent)[0].arrays[0]

    args = put(mesh, [table, cotangent], [P("data"), P()])
    (gradient,) = BAGS.gradients(None, [cotangent])
    assert_close(jax.jit(step)(*args), adagrad(table, 0, gradient, lr=0.1, eps=1)[0])
    assert not collectives(jax.jit(step).lower(*args).compile())
