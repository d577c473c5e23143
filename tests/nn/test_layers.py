"""`SparseLinear`, `MoE` and `EmbeddingBag` against their dense references."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs.nn import EmbeddingBag, MoE, SparseLinear
from tests.embedding.reference import Case
from tests.nn.reference import EXPERT_PARAMS, dense_moe, params_of, with_params
from tests.support.jaxprs import equations
from tests.support.reference import Input, Pattern, assert_close, check

BAND = jbs.layouts.banded((32, 48), 16, 0, 1)


@pytest.mark.slow
@pytest.mark.once
def test_jbs_works_without_flax():
    code = """
import sys
sys.modules["flax"] = None
from jbs import *
import jbs, numpy
print(jbs.ragged_dot(numpy.full((1, 1), 2.0), numpy.full((1, 1, 1), 3.0), [1]))
jbs.nn
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[[6.]]\n"
    assert "ModuleNotFoundError" in done.stderr and "flax" in done.stderr.splitlines()[-1]


class TestSparseLinear:
    @pytest.mark.quick(dynamic=True, batch=(5,))
    @pytest.mark.parametrize("batch", [(), (5,), (2, 3)], ids=str)
    def test_values_and_gradients(self, rng, dynamic, batch):
        pattern = Pattern.random(rng, (40, 50), dynamic=dynamic)
        layer = SparseLinear(40, 50, pattern.layout, rngs=nnx.Rngs(0))
        check(
            lambda x, w, bias: with_params(layer, kernel=w.blocks, bias=bias)(x),
            lambda x, w, bias: x @ w + bias,
            Input.random(rng, (*batch, 40)),
            Input.random(rng, (40, 50), pattern),
            Input.random(rng, (50,)),
        )

    @pytest.mark.quick(axes=(0, None, None))
    @pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (1, 0, 0)], ids=str)
    def test_vmap_over_the_input_or_the_parameters(self, rng, axes):
        pattern = Pattern.random(rng, (40, 50))
        layer = SparseLinear(40, 50, pattern.layout, rngs=nnx.Rngs(0))
        of_x, of_w, of_bias = (() if axis is None else (3,) for axis in axes)
        mapped = jax.vmap(lambda x, blocks, bias: with_params(layer, kernel=blocks, bias=bias)(x), axes)
        check(
            lambda x, w, bias: mapped(x, w.blocks, bias),
            jax.vmap(lambda x, w, bias: x @ w + bias, axes),
            Input.random(rng, (*of_x, 3, 5, 40)),
            Input.random(rng, (*of_w, 40, 50), pattern),
            Input.random(rng, (*of_bias, 50)),
        )

    def test_second_derivatives(self, rng):
        pattern = Pattern.random(rng, (40, 50))
        layer = SparseLinear(40, 50, pattern.layout, rngs=nnx.Rngs(0))

        def slope(fn):
            return jax.grad(lambda *args: (fn(*args) ** 2).sum(), 2)

        check(
            slope(lambda x, w, bias: with_params(layer, kernel=w.blocks, bias=bias)(x)),
            slope(lambda x, w, bias: x @ w + bias),
            *(Input.random(rng, *args) for args in (((5, 40),), ((40, 50), pattern), ((50,),))),
        )

    def test_no_tokens(self):
        layer = SparseLinear(32, 48, BAND, rngs=nnx.Rngs(0))
        gradients = nnx.grad(lambda layer: layer(jnp.ones((2, 0, 32))).sum())(layer)
        np.testing.assert_array_equal(gradients["bias"][...], np.zeros(48))
        np.testing.assert_array_equal(gradients["kernel"][...], np.zeros((4, 16, 16)))

    def test_tables_that_xla_offers_the_kernels_in_place(self, rng):
        """On a GPU it does so with slices of a multiple of 256 bytes."""
        pattern = Pattern(np.ones((8, 8), bool), (16, 16), (128, 128))
        layer = SparseLinear(128, 128, pattern.layout, use_bias=False, rngs=nnx.Rngs(0))

        def with_traced_tables(x, w):
            return with_params(layer, kernel=w.blocks, layout=jax.lax.optimization_barrier(layer.layout[...]))(x)

        check(with_traced_tables, jnp.matmul, Input.random(rng, (5, 128)), Input.random(rng, (128, 128), pattern))

    def test_with_a_full_layout_it_is_flaxs_layer(self, rng):
        sparse = SparseLinear(40, 50, jbs.Layout.full((40, 50), 16), use_bias=False, rngs=nnx.Rngs(0))
        dense, x = nnx.Linear(40, 50, use_bias=False, rngs=nnx.Rngs(0)), rng.normal(size=(3, 40)).astype("f")
        np.testing.assert_array_equal(jbs.to_dense(sparse.weight), dense.kernel[...])
        assert_close(sparse(x), np.asarray(dense(x), float))
        assert list(nnx.state(sparse, nnx.Param)) == ["kernel"]

    @pytest.mark.quick(density=0.5)
    @pytest.mark.once
    @pytest.mark.parametrize("density", [0.1, 0.5])
    def test_it_starts_with_the_variance_of_a_dense_layer(self, density):
        layer = SparseLinear(512, 256, jbs.layouts.random(jax.random.key(0), (512, 256), 16, density), rngs=nnx.Rngs(0))
        assert float((jbs.to_dense(layer.weight) ** 2).sum(0).mean()) == pytest.approx(1, abs=0.05)

    def test_an_empty_layout_leaves_the_bias(self):
        empty = jbs.Layout.from_mask(np.zeros((2, 3)), 16)
        layer = SparseLinear(32, 48, empty, bias_init=jax.nn.initializers.ones, rngs=nnx.Rngs(0))
        np.testing.assert_array_equal(layer(jnp.ones((2, 32))), np.ones((2, 48)))

    @pytest.mark.once
    def test_the_saved_form_of_the_layout(self):
        """Released checkpoints hold it, so it must not change."""
        saved = [0, 2, 4, 0, 0, 1, 1, 0, 1, 1, 2, 0, 1, 3, 4, 0, 0, 1, 1, 0, 1, 2, 3, 0]
        layer = SparseLinear(32, 48, BAND, rngs=nnx.Rngs(0))
        assert layer.layout[...].tolist() == saved
        np.testing.assert_array_equal(layer.weight.layout.to_mask(), BAND.to_mask())

    @pytest.mark.once
    def test_a_layout_can_be_assigned(self):
        layer, mask = SparseLinear(32, 48, BAND, rngs=nnx.Rngs(0)), np.array([[1, 0, 1], [0, 1, 0]])
        layer.layout[...] = jbs.Layout.from_mask(mask, 16)
        np.testing.assert_array_equal(layer.weight.layout.to_mask(), mask)
        layer.layout.set_value(jnp.zeros(5, jnp.int32))
        with pytest.raises(ValueError, match="a layer of the same sizes"):
            layer(jnp.ones(32))

    @pytest.mark.thorough
    def test_dtypes(self):
        layer = SparseLinear(32, 48, BAND, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        assert layer(jnp.ones((2, 32))).dtype == jnp.bfloat16
        gradient = nnx.grad(lambda layer: layer(jnp.ones((2, 32))).sum())(layer)
        assert gradient["kernel"].dtype == gradient["bias"].dtype == jnp.float32
        assert SparseLinear(32, 48, BAND, param_dtype=jnp.float16, rngs=nnx.Rngs(0)).weight.dtype == jnp.float16

    @pytest.mark.once
    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda layer: SparseLinear(48, 32, BAND, rngs=nnx.Rngs(0)), r"\(in_features, out_features\), \(48, 32\)"),
            (lambda layer: layer(jnp.ones((2, 31))), "32"),
            (lambda layer: with_params(layer, bias=jnp.ones(47))(jnp.ones(32)), r"bias must have shape \(48,\)"),
            (lambda layer: layer.relayout(jbs.Layout.full((32, 48), 16)), "capacity"),
            (lambda layer: layer.layout.set_value(jbs.Layout.full((32, 48), 16)), "capacity"),
            (lambda layer: layer.layout.set_value(BAND.T), "keep the layer's shape"),
            (lambda layer: layer.relayout(BAND.with_block(32)), "block size"),
            (lambda layer: layer.relayout(jbs.layouts.banded((32, 48), 16, 0, 0), layer.bias), "companion"),
        ],
    )
    def test_bad_input_changes_nothing(self, call, message):
        layer = SparseLinear(32, 48, BAND, rngs=nnx.Rngs(0))
        before = jbs.to_dense(layer.weight)
        with pytest.raises(ValueError, match=message):
            call(layer)
        np.testing.assert_array_equal(jbs.to_dense(layer.weight), before)


def check_moe(layer, x, **options):
    """The balance loss is added to the output, so that its gradient is checked too."""

    def ours(x, *params):
        y, balance = with_params(layer, **dict(zip(EXPERT_PARAMS, params, strict=True)))(x)
        return y + balance.astype(y.dtype)

    def reference(*arrays):
        return sum(dense_moe(*arrays, layer.top_k, layer.normalize))

    check(ours, reference, x, *params_of(layer, EXPERT_PARAMS), floor=0.1, **options)


class TestMoE:
    @pytest.mark.quick(batch=(2, 21))
    @pytest.mark.parametrize(("batch", "top_k"), [((37,), 1), ((2, 21), 2), ((), 2), ((9,), 5)], ids=str)
    def test_values_and_gradients(self, rng, batch, top_k):
        layer = MoE(12, 20, 5, top_k, rngs=nnx.Rngs(0))
        assert layer.normalize == (top_k > 1)
        check_moe(layer, Input.random(rng, (*batch, 12)), jvp=True)

    def test_no_gradient_is_a_scatter_even_under_vmap(self):
        """A scatter-add would sum in any order on a GPU."""
        layer = MoE(12, 20, 5, 2, rngs=nnx.Rngs(0))
        gradient = jax.make_jaxpr(jax.grad(lambda x: jax.vmap(layer)(x)[0].sum()))(jnp.ones((2, 7, 12)))
        assert not any(eqn.primitive.name.startswith("scatter") for eqn in equations(gradient.jaxpr))

    @pytest.mark.slow
    @settings(max_examples=5)
    @given(st.integers(1, 40), st.integers(1, 6), st.integers(0, 5), st.booleans())
    @pytest.mark.once
    def test_any_size(self, tokens, experts, more, normalize):
        layer = MoE(8, 8, experts, 1 + more % experts, normalize=normalize, rngs=nnx.Rngs(tokens))
        check_moe(layer, Input.random(np.random.default_rng(tokens), (tokens, 8)))

    @pytest.mark.slow
    def test_no_token_is_dropped_when_all_pick_the_same_experts(self, rng):
        layer = MoE(12, 20, 8, 2, router_init=jax.nn.initializers.zeros, rngs=nnx.Rngs(0))
        x = Input.random(rng, (150, 12))
        np.testing.assert_array_equal(layer.route(x.values)[0], [[0, 1]] * 150)
        check_moe(layer, x)

    @pytest.mark.slow
    def test_bfloat16(self, rng):
        layer, x = MoE(16, 32, 4, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), Input.random(rng, (40, 16))
        check_moe(layer, x, dtype=jnp.bfloat16, tolerance=0.04)

    def test_no_tokens(self):
        y, balance = MoE(12, 20, 5, 2, rngs=nnx.Rngs(0))(jnp.ones((0, 12)))
        assert y.shape == (0, 12) and balance == 0

    @pytest.mark.slow
    def test_an_expert_that_the_layer_lacks_adds_nothing(self, rng):
        layer, x = MoE(12, 20, 3, 1, rngs=nnx.Rngs(0)), rng.normal(size=(4, 12)).astype("f")
        some = layer.mix(x, np.array([[2, -1], [3, 0], [-7, 99], [1, 3]]), np.ones((4, 2), "f"))
        alone = layer.mix(x, np.array([[2], [0], [0], [1]]), np.array([[1], [1], [0], [1]], "f"))
        assert_close(some, np.asarray(alone, float))

    @pytest.mark.thorough
    def test_padding_has_no_part_in_the_output_the_balance_or_a_gradient(self, rng):
        layer, x = MoE(12, 20, 5, 2, rngs=nnx.Rngs(0)), Input.random(rng, (4, 64, 12))
        mask = np.arange(64) < np.array([[40], [0], [23], [1]])
        x.values[~mask] = np.nan

        def ours(x, *params):
            y, balance = with_params(layer, **dict(zip(EXPERT_PARAMS, params, strict=True)))(x, mask=mask)
            return jnp.append(y, 100 * balance)

        def reference(x, *params):
            y, balance = dense_moe(x[mask], *params, top_k=2)
            return jnp.append(jnp.zeros_like(x).at[mask].set(y), 100 * balance)

        check(ours, reference, x, *params_of(layer, EXPERT_PARAMS))
        experts, weights, _ = layer.route(x.values, mask)
        assert (experts[~mask] == -1).all() and not weights[~mask].any() and (experts[mask] >= 0).all()
        y, balance = layer(x.values, np.zeros_like(mask))
        assert not y.any() and balance == 0
        with pytest.raises(TypeError, match="mask must be boolean"):
            layer(x.values, mask.astype("i"))
        with pytest.raises(ValueError, match=r"mask must have shape \(4, 64\)"):
            layer(x.values, mask[0])

    @pytest.mark.thorough
    def test_a_bad_token_spoils_no_other(self, rng):
        layer, x = MoE(12, 20, 3, 2, rngs=nnx.Rngs(0)), jnp.asarray(rng.normal(size=(9, 12)), "f")
        assert_close(layer(x.at[0].set(jnp.nan))[0][1:], np.asarray(layer(x)[0][1:], float))

    @pytest.mark.once
    def test_bad_input(self):
        with pytest.raises(ValueError, match="top_k must be from 1 to num_experts, 3, got 4"):
            MoE(12, 20, 3, 4, rngs=nnx.Rngs(0))
        layer = MoE(12, 20, 3, 2, rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match="12"):
            layer(jnp.ones((2, 11)))
        with pytest.raises(ValueError, match=r"both be \[\.\.\., k\]"):
            layer.mix(jnp.ones((2, 12)), jnp.zeros((2, 2), int), jnp.ones((2, 1)))
        with pytest.raises(TypeError, match="integers"):
            layer.mix(jnp.ones((2, 12)), jnp.zeros((2, 2)), jnp.ones((2, 2)))


class TestEmbeddingBag:
    INDICES, OFFSETS = np.array([3, 0, 3, 8, 1, 0]), np.array([0, 3, 3, 5])

    @pytest.mark.quick(mode="mean")
    @pytest.mark.parametrize("mode", ["sum", "mean"])
    def test_values_and_gradients(self, rng, mode):
        layer = EmbeddingBag(9, 5, mode=mode, rngs=nnx.Rngs(0))
        case = Case([(9, 5)], [0], [3], self.INDICES, self.OFFSETS)
        check(
            lambda table, weights: with_params(layer, embedding=table)(self.INDICES, self.OFFSETS, weights),
            lambda table, weights: case.reference(weights, table, mode=mode),
            *params_of(layer, ["embedding"]),
            Input.random(rng, (6,)),
        )

    def test_it_starts_as_flaxs_table_does(self):
        ours, theirs = (kind(9, 5, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)) for kind in (EmbeddingBag, nnx.Embed))
        np.testing.assert_array_equal(ours(self.INDICES, np.arange(7)), theirs(jnp.asarray(self.INDICES)), strict=True)

    @pytest.mark.once
    def test_a_bad_mode_is_refused_at_once(self):
        with pytest.raises(ValueError, match="'sum' or 'mean'"):
            EmbeddingBag(9, 5, mode="max", rngs=nnx.Rngs(0))
