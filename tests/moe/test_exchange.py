"""Expert parallelism: `jbs.moe` with `axis_name`, against the dense reference for all the tokens and experts."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.ops.moe import exchange
from tests.moe.checks import BIASES, POSITIONAL, call, draw, positional_arguments, routing, tolerance_of
from tests.moe.reference import dense_moe
from tests.support import meshes
from tests.support.errors import check_refused, ones
from tests.support.float64 import assert_all_close, check_program, other_derivatives
from tests.support.ranks import AXIS, on_ranks
from tests.support.reference import TOLERANCE, Input, check

pytestmark = pytest.mark.usefixtures("ranks_axis")
P, TOKENS, K, SHAPE = jax.P, 320, 3, (8, 12, 20)


@pytest.fixture(autouse=True, scope="module")
def _no_room_for_any_routing():
    """Even these few tokens then get buffers for near-even routing only."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "_FEW", 0)
        yield


def exchanged(ranks=4, check_vma=True):
    """`jbs.moe` for whole arrays, whose first axes the ranks divide."""

    def whole(*arrays, biases=None, **options):
        def own(arrays, biases):
            return jbs.moe(*arrays, biases=biases, **options, axis_name=AXIS)

        axes = jax.tree.map(lambda _: 0, (arrays, biases))
        return on_ranks(own, axes, 0, ranks, check_vma)(arrays, biases)

    return whole


def check_exchange(experts, arrays, activation=None, **setup):
    def bound(fn):
        return lambda *values: call(fn, experts, dict(zip(arrays, values, strict=True)), activation=activation)

    inputs, tolerance = map(Input, arrays.values()), 2 * tolerance_of(arrays["x"].dtype)
    check(bound(exchanged(**setup)), bound(dense_moe), *inputs, tolerance=tolerance)


ROUTINGS = {
    "even": lambda rng: routing(rng, (TOKENS,), K, 8),
    "one expert": lambda rng: np.full((TOKENS, K), 5, np.int32),
    "one device": lambda rng: rng.integers(2, size=(TOKENS, K), dtype=np.int32),
    "skewed on one device": lambda rng: np.where(np.arange(TOKENS)[:, None] < 80, 7, routing(rng, (TOKENS,), K, 8)),
    "one assignment each": lambda rng: np.tile(np.array([-1, 2, 8], np.int32), (TOKENS, 1)),
    "no expert": lambda rng: np.full((TOKENS, K), -1, np.int32),
}


@pytest.mark.quick(name="skewed on one device", dtype="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_no_token_is_dropped(rng, name, dtype):
    experts = ROUTINGS[name](rng)
    check_exchange(experts, draw(rng, experts, SHAPE, dtype, biases=BIASES))


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_any_number_of_devices(rng, ranks, check_vma):
    experts = ROUTINGS["skewed on one device"](rng).reshape(8, -1, K)
    check_exchange(experts, draw(rng, experts, SHAPE, gated=False), ranks=ranks, check_vma=check_vma)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["even", "one expert"])
def test_a_pipeline_of_rounds(rng, monkeypatch, name):
    monkeypatch.setattr(exchange, "_LEAST_ROUND", 80)
    experts = ROUTINGS[name](rng)
    arrays = draw(rng, experts, (8, 10, 20), biases=BIASES)
    assert str(jax.make_jaxpr(lambda arrays: call(exchanged(), experts, arrays))(arrays)).count("barrier") == 3 + 2
    check_exchange(experts, arrays)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["even", "skewed"])
def test_sizes_that_take_hoppers_kernels_in_a_scan(rng, name):
    experts = routing(rng, (4 * 8192,), 8, 16) if name == "even" else rng.integers(5, size=(4 * 8192, 8))
    arrays = draw(rng, experts, (16, 256, 128), "bfloat16", poison=False)

    def two_layers(fn, arrays):
        def layer(x, _):
            return x + call(fn, experts, arrays | {"x": x}) / 8, None

        return jax.lax.scan(layer, arrays["x"], length=2)[0]

    steps = (meshes.with_gradients(functools.partial(two_layers, fn)) for fn in (exchanged(), jbs.moe))
    actual, expected = (jax.jit(step)(arrays) for step in steps)
    expected = jax.tree.map(lambda x: np.asarray(x, np.float64), expected)
    assert_all_close(actual, expected, tolerance=4 * TOLERANCE["bfloat16"], floor=0.5)


@pytest.mark.slow
@hypothesis.settings(max_examples=6)
@hypothesis.given(st.integers(2, 5), st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.floats(0, 1))
def test_any_sizes_and_skew(ranks, tokens, k, each, skew):
    rng = np.random.default_rng(0)
    experts = np.where(rng.random((ranks * tokens, k)) < skew, 0, routing(rng, (ranks * tokens,), k, ranks * each))
    check_exchange(experts, draw(rng, experts, (ranks * each, 5, 7)), ranks=ranks)


def positional(x, weights, gate, up, down, up_bias, down_bias, experts):
    return exchanged()(x, experts, weights, gate, up, down, biases=(None, up_bias, down_bias))


def skewed_arguments(rng, tokens=(160,)):
    *floats, experts = positional_arguments(rng, tokens, (4, 6, 5))
    return [*floats, np.where(rng.random(experts.shape) < 0.8, 1, experts)]


def scalar(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


def with_gradients(fn):
    return jax.value_and_grad(scalar(fn), tuple(range(7)))


def scanned(fn, x, *others):
    return jax.lax.scan(lambda x, _: (x + jax.checkpoint(fn)(x, *others) / 4, None), x, length=2)[0]


def mapped(fn, x, *others):
    """The examples need different numbers of rounds."""
    experts = jnp.stack([others[-1], jnp.full_like(others[-1], -1).at[::9].set(3)])
    return jax.vmap(fn, (0, *[None] * 6, 0))(jnp.stack([x, -x]), *others[:-1], experts)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [scanned, mapped])
def test_transformations(rng, wrap):
    def program(fn, *args):
        return with_gradients(functools.partial(wrap, fn))(*args)

    check_program(program, positional, POSITIONAL[1], *skewed_arguments(rng), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", ["jvp", "jvp of grad"])
def test_forward_mode(rng, derivative):
    *floats, experts = skewed_arguments(rng)
    tangents = tuple(Input.random(rng, x.shape).values / 4 for x in floats)
    program = other_derivatives(with_gradients, scalar)[derivative]
    check_program(program, positional, POSITIONAL[1], tuple(floats), tangents, experts, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("has_closure", [False, True])
def test_groups_along_another_axis_make_their_own_rounds(rng, has_closure):
    """Only the first group along "data" overflows. An activation may close over an array that has a gradient."""
    if jax.device_count() < 8:
        pytest.skip("one device makes only one group")
    mesh, tokens = meshes.mesh_of("explicit", 2, 4), P(("data", "model"))
    experts = ROUTINGS["skewed on one device"](rng)
    arrays = draw(rng, experts, SHAPE, poison=False)

    def moe(slope, x, weights, gate, up, down, experts, **options):
        activation = (lambda g, u: jnp.tanh(slope * g) * u) if has_closure else None
        return jbs.moe(x, experts, weights, gate, up, down, activation=activation, **options)

    specs = (P(), tokens, tokens, *[P("model")] * 3, tokens)
    mapped = jax.shard_map(functools.partial(moe, axis_name="model"), mesh=mesh, in_specs=specs, out_specs=tokens)
    arguments = np.float32(0.7), *arrays.values(), experts
    meshes.check_sharded(mesh, mapped, arguments, specs, tokens, whole=moe, allowed={"all-to-all"})


@pytest.mark.once
def test_few_tokens_need_no_later_round(rng, monkeypatch):
    monkeypatch.setattr(exchange, "_FEW", 512)
    experts = np.zeros((24, K), np.int32)
    arrays = draw(rng, experts, SHAPE)
    assert "pmax" not in str(jax.make_jaxpr(lambda arrays: call(exchanged(), experts, arrays))(arrays))


@pytest.mark.once
def test_an_axis_name_outside_shard_map_is_refused():
    arrays = ones(2, 4), ones(2, 1, dtype=np.int32), ones(2, 1), None, ones(1, 4, 4), ones(1, 4, 4)
    check_refused(lambda: jbs.moe(*arrays, axis_name="x"), ValueError, "axis_name must name axes of an enclosing")


@pytest.mark.once
@pytest.mark.parametrize("of_experts", [P(), P("data")], ids=["whole", "sharded"])
def test_an_activation_that_closes_over_an_array_on_explicit_axes_is_refused(of_experts):
    def layer(slope, x, experts, weights, up):
        return jbs.moe(x, experts, weights, None, up, up, activation=lambda u: jnp.tanh(slope * u))

    arrays = np.float32(2), ones(4, 4), ones(4, 1, dtype=np.int32), ones(4, 1), ones(4, 4, 4)
    args = meshes.put(meshes.mesh_of("explicit"), arrays, [P(), *[P("data")] * 3, of_experts])
    with pytest.raises(TypeError, match="cannot close over JAX arrays"):
        jax.eval_shape(layer, *args)
