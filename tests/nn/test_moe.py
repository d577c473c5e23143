"""The options of `nn.MoE`, and the layers of published models that they add up to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jbs.nn import MoE
from tests.nn import published_moe as published
from tests.nn.reference import EXPERT_PARAMS, with_params
from tests.support.float64 import in_float64
from tests.support.meshes import check_sharded, mesh_of
from tests.support.reference import Input, assert_close, check

SHARED = "shared_gate", "shared_up", "shared_down"
GROUPS = {"top_k": 3, "num_groups": 4, "top_groups": 2, "routed_scale": 2.5}
DEEPSEEK = {"scoring": "sigmoid", "use_balancing_bias": True, "shared_features": 10, **GROUPS}


def abstract(**options):
    """A layer of 16 experts, whose arrays are only shapes. Drawing real ones would compile a program for each."""
    return nnx.eval_shape(lambda: MoE(12, 20, 16, **{"top_k": 3} | options, rngs=nnx.Rngs(0)))


def drawn(rng, layer, names):
    shapes = [getattr(layer, name).get_value().shape for name in names]
    return [(rng.normal(size=shape) / 3).astype(np.float32) for shape in shapes]


def built(rng, **options):
    layer = abstract(**options)
    names = list(nnx.state(layer))
    return with_params(layer, **dict(zip(names, map(jnp.asarray, drawn(rng, layer, names)), strict=True)))


def check_layer(layer, names, reference, x, params, mask=None):
    """The last row of the result is the balance loss, so that its gradient is checked too."""

    def joined(y, balance):
        return jnp.concatenate([y, jnp.full_like(y[:1], balance)])

    def ours(x, *params):
        return joined(*with_params(layer, **dict(zip(names, params, strict=True)))(x, mask))

    def of_real_tokens(x, *params):
        real = np.arange(len(x)) if mask is None else np.flatnonzero(mask)
        y, balance = reference(x[real], *params)
        return joined(jnp.zeros_like(x).at[real].set(y), balance)

    check(ours, of_real_tokens, Input(x), *map(Input, params))


def tokens(rng, *shape):
    return rng.normal(size=(*shape, 12)).astype(np.float32)


@pytest.mark.slow
def test_qwen3(rng):
    layer, reference = abstract(top_k=4), functools.partial(published.qwen3, top_k=4)
    check_layer(layer, EXPERT_PARAMS, reference, tokens(rng, 30), drawn(rng, layer, EXPERT_PARAMS))


@pytest.mark.quick(is_padded=True)
@pytest.mark.parametrize("is_padded", [False, True])
def test_deepseek_v3(rng, is_padded):
    """Most biased scores are negative, so a closed group's must count as less than 0."""
    bias, names = (rng.normal(size=16) / 4 - 1).astype(np.float32), (*EXPERT_PARAMS, *SHARED)
    layer, x, mask = with_params(abstract(**DEEPSEEK), balancing_bias=bias), tokens(rng, 30), None
    if is_padded:
        mask = rng.random(30) < 0.7
        x[~mask] = np.nan
    reference = functools.partial(published.deepseek_v3, bias=bias, **GROUPS)
    check_layer(layer, names, reference, x, drawn(rng, layer, names), mask)


@pytest.mark.slow
def test_gpt_oss(rng):
    def activation(g, u):
        g = jnp.minimum(g, 7)
        return g * jax.nn.sigmoid(1.702 * g) * (jnp.clip(u, -7, 7) + 1)

    def reference(x, router, router_bias, gate, up, gate_bias, up_bias, down, down_bias):
        gate_up, bias = (jax.lax.collapse(jnp.stack(pair, -1), -2) for pair in ((gate, up), (gate_bias, up_bias)))
        return published.gpt_oss(x, router, router_bias, gate_up, bias, down, down_bias, top_k=4)

    layer = abstract(top_k=4, activation=activation, use_bias=True, use_router_bias=True)
    names = "router", "router_bias", "gate", "up", "gate_bias", "up_bias", "down", "down_bias"
    params = [5 * x if name in ("gate", "up") else x for name, x in zip(names, drawn(rng, layer, names), strict=True)]
    check_layer(layer, names, reference, tokens(rng, 30), params)  # A fifth of the hidden values reach the clamps.


@pytest.mark.slow
def test_experts_without_a_gate_and_unnormalised_sigmoid_weights(rng):
    def expert(token, up, down):
        return jnp.square(jax.nn.relu(token @ up)) @ down

    def reference(x, router, up, down, *shared):
        scores = jax.nn.sigmoid(x @ router)
        experts = published.best(scores, 3)
        y = published.routed(x, experts, jnp.take_along_axis(scores, experts, -1) / 2, expert, up, down)
        return y + expert(x, *shared), published.balance_loss(experts, scores / scores.sum(-1, keepdims=True))

    options = {"gated": False, "scoring": "sigmoid", "normalize": False, "routed_scale": 0.5, "shared_features": 7}
    layer = abstract(activation=lambda u: jnp.square(jax.nn.relu(u)), **options)
    names = "router", "up", "down", *SHARED[1:]
    check_layer(layer, names, reference, tokens(rng, 30), drawn(rng, layer, names))


@pytest.mark.slow
def test_a_balancing_bias_is_added_to_probabilities_and_not_to_logits(rng):
    layer, x = built(rng, use_balancing_bias=True, normalize=False), tokens(rng, 50)
    layer.balancing_bias[...] /= 5
    probabilities = in_float64(lambda x, router: jax.nn.softmax(x @ router), x, layer.router[...])
    expected = np.argsort(-(probabilities + np.asarray(layer.balancing_bias[...])[None]))[:, :3]
    experts, weights, _ = layer.route(x)
    np.testing.assert_array_equal(experts, expected)
    assert_close(weights, np.take_along_axis(probabilities, expected, -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_groups", "top_groups", "top_k"), [(8, 2, 4), (2, 1, 1), (4, 4, 5), (4, None, 5), (1, 1, 2)]
)
def test_group_limited_routing(rng, num_groups, top_groups, top_k):
    groups = {"top_k": top_k, "num_groups": num_groups, "top_groups": top_groups, "routed_scale": 2.5}
    layer, x = built(rng, **DEEPSEEK | groups, normalize=True), tokens(rng, 50)
    reference = functools.partial(published.deepseek_v3_routing, **groups | {"top_groups": top_groups or num_groups})
    expected = in_float64(reference, x, layer.router[...], layer.balancing_bias[...])
    experts, weights, balance = layer.route(x)
    np.testing.assert_array_equal(experts, expected[0])
    assert_close(weights, expected[1])
    assert_close(balance, expected[2])


@pytest.mark.slow
def test_sigmoid_scores_that_underflow_give_no_nan(rng):
    layer = built(rng, scoring="sigmoid", use_router_bias=True)
    layer.router_bias[...] -= 200

    def total(layer, x):
        y, balance = layer(x)
        return y.sum() + balance

    assert all(np.isfinite(x).all() for x in jax.tree.leaves(nnx.value_and_grad(total)(layer, tokens(rng, 5))))


@pytest.mark.slow
def test_the_shared_expert_is_no_part_of_mix(rng):
    layer, x = built(rng, shared_features=10, routed_scale=2.0), tokens(rng, 2, 9)
    mixed = np.asarray(layer.mix(x, *layer.route(x)[:2]))
    assert_close(layer(x)[0], mixed + in_float64(published.gated_mlp, x, *(getattr(layer, n)[...] for n in SHARED)))
    assert not layer.mix(x, np.full((2, 9, 1), -1), np.ones((2, 9, 1), np.float32)).any()


@pytest.mark.slow
def test_rebalance_moves_each_bias_against_its_load():
    layer = MoE(12, 20, 4, 2, use_balancing_bias=True, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer.balancing_bias[...], np.zeros(4, np.float32), strict=True)
    experts = np.array([[[0, 1], [0, 1], [-1, -1]], [[0, 2], [0, 3], [-1, 4]]])  # loads of 4, 2, 1 and 1
    layer.rebalance(experts)
    np.testing.assert_array_equal(layer.balancing_bias[...], np.float32([-1e-3, 0, 1e-3, 1e-3]), strict=True)
    nnx.jit(MoE.rebalance)(layer, experts, 0.5)
    np.testing.assert_allclose(layer.balancing_bias[...], [-0.501, 0, 0.501, 0.501], 1e-6)


@pytest.mark.slow
@pytest.mark.once
def test_rebalancing_evens_the_load(rng):
    layer, x = built(rng, **DEEPSEEK), tokens(rng, 1000) + 1

    @nnx.jit
    def step(layer):
        experts = layer.route(x)[0]
        layer.rebalance(experts, 5e-3)
        return jnp.bincount(experts.ravel(), length=16).max()

    heaviest = [int(step(layer)) / (3000 / 16) for _ in range(300)]
    assert heaviest[0] > 2 and heaviest[-1] < 1.25


DEFAULT = {"router": (12, 16), "gate": (16, 12, 20), "up": (16, 12, 20), "down": (16, 20, 12)}
UNGATED = {name: shape for name, shape in DEFAULT.items() if name != "gate"}
LEAVES = [
    ({}, DEFAULT),
    ({"use_bias": True}, DEFAULT | {"gate_bias": (16, 20), "up_bias": (16, 20), "down_bias": (16, 12)}),
    ({"gated": False, "use_bias": True}, UNGATED | {"up_bias": (16, 20), "down_bias": (16, 12)}),
    ({"use_router_bias": True}, DEFAULT | {"router_bias": (16,)}),
    (DEEPSEEK, DEFAULT | {"shared_gate": (12, 10), "shared_up": (12, 10), "shared_down": (10, 12)}),
]


@pytest.mark.once
@pytest.mark.quick(options=DEEPSEEK)
@pytest.mark.parametrize(("options", "params"), LEAVES, ids=["default", "biases", "no gate", "router bias", "DeepSeek"])
def test_leaves(options, params):
    layer = abstract(param_dtype=jnp.bfloat16, **options)
    learned, others = (
        {name: (x.shape, x.dtype.name) for name, x in nnx.to_pure_dict(state).items()}
        for state in nnx.state(layer, nnx.Param, ...)
    )
    assert learned == {name: (shape, "bfloat16") for name, shape in params.items()}
    assert others == ({"balancing_bias": ((16,), "float32")} if "use_balancing_bias" in options else {})


@pytest.mark.slow
@pytest.mark.once
def test_a_seed_gives_the_initial_values_of_earlier_releases():
    layer, rngs, init = MoE(12, 20, 3, 2, rngs=nnx.Rngs(7)), nnx.Rngs(7), jax.nn.initializers.lecun_normal()
    np.testing.assert_array_equal(layer.router[...], init(rngs.params(), (12, 3)))
    for param, shape in ((layer.gate, (12, 20)), (layer.up, (12, 20)), (layer.down, (20, 12))):
        np.testing.assert_array_equal(param[...], [init(key, shape) for key in jax.random.split(rngs.params(), 3)])


@pytest.mark.slow
def test_every_option_in_bfloat16(rng):
    options = DEEPSEEK | {"use_bias": True, "use_router_bias": True}
    wide, x = built(np.random.default_rng(1), **options), tokens(rng, 30)
    y, balance = built(np.random.default_rng(1), dtype=jnp.bfloat16, **options)(x)
    assert (y.dtype, balance.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(y, np.asarray(wide(x)[0]), 0.04)  # The parameters and the input are rounded too.
    assert balance == wide(x)[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_every_option_with_sharded_tokens(rng, kind):
    graph, state = nnx.split(built(rng, **DEEPSEEK, use_bias=True, use_router_bias=True))

    def step(state, x, mask):
        layer = nnx.merge(graph, state, copy=True)
        results = layer(x, mask)
        layer.rebalance(layer.route(x, mask)[0], 0.1)
        return *results, layer.balancing_bias[...]

    spec = jax.P("data", "model")
    check_sharded(
        mesh_of(kind), step, [state, tokens(rng, 4, 6), rng.random((4, 6)) < 0.8], [jax.P(), spec, spec], spec
    )


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "tanh"}, "scoring.*'tanh'"),
        ({"num_groups": 3, "top_groups": 2}, "num_groups"),
        ({"num_groups": 0}, "num_groups"),
        ({"num_groups": 4, "top_groups": 5}, "top_groups"),
        ({"num_groups": 4, "top_groups": 0}, "top_groups"),
        ({"num_groups": 8, "top_groups": 1}, "top_k|top_groups"),
        ({"shared_features": -1}, "shared_features"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        abstract(**options)


@pytest.mark.once
def test_rebalance_needs_a_bias_and_integers():
    with pytest.raises(ValueError, match="use_balancing_bias"):
        abstract().rebalance(np.zeros((5, 3), np.int32))
    with pytest.raises(TypeError, match="experts must hold integers"):
        abstract(use_balancing_bias=True).rebalance(np.zeros((5, 3), np.float32))


@pytest.mark.thorough
@pytest.mark.parametrize("nan", [np.nan, -np.nan], ids=["nan", "-nan"])
def test_nan_in_the_router_is_not_hidden(nan):
    layer = MoE(4, 4, 6, 2, use_router_bias=True, rngs=nnx.Rngs(0))
    layer.router_bias[...] = jnp.asarray(np.array([0, 0, 0, nan, 0, 0], np.float32))
    assert jnp.isnan(layer(jnp.ones((3, 4)))[0]).all()


def test_rebalance_with_narrow_integers():
    layer = MoE(1, 1, 300, 1, use_balancing_bias=True, rngs=nnx.Rngs(0))
    layer.rebalance(np.zeros((2, 1), np.uint8), rate=1)
    assert layer.balancing_bias[...].tolist() == [-1] + [1] * 299


@pytest.mark.once
def test_a_subclass_may_route_without_a_mask(rng):
    class ToTheLast(MoE):
        def route(self, inputs):
            return np.full((len(inputs), 1), 15, np.int32), np.ones((len(inputs), 1), np.float32), 0.0

    layer, x = nnx.eval_shape(lambda: ToTheLast(12, 20, 16, 1, rngs=nnx.Rngs(0))), rng.normal(size=(3, 12)).astype("f")
    matrices = dict(zip(("gate", "up", "down"), drawn(rng, layer, ("gate", "up", "down")), strict=True))
    actual, _ = jax.jit(lambda matrices, x: with_params(layer, **matrices)(x))(matrices, x)
    gate, up, down = (matrix[15].astype(np.float64) for matrix in matrices.values())
    assert_close(actual, (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down)
