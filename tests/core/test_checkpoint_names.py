"""A policy of `jax.checkpoint` that names an operation keeps its forward pass from running twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.jaxprs import equations
from tests.support.meshes import assert_same, mesh_of, put

pytestmark = pytest.mark.once

save_only_these_names = jax.checkpoint_policies.save_only_these_names
X = np.random.default_rng(0).normal(size=(4, 32, 2, 16)).astype("f")
WEIGHT = jbs.BlockSparse(X[:1, :16, 0], jbs.Layout.full((16, 16), 16))
# For each name: a layer, its Operation, and how many of those its backward pass holds.
LAYERS = {
    "jbs.attention": (lambda x: jbs.attention(x, x, x, is_causal=True), "Attention", 0),
    "jbs.matmul": (lambda x: x @ WEIGHT, "Matmul", 1),
    "jbs.ragged_dot": (lambda x: jbs.ragged_dot(x, X[:2, :16, 0], np.array([1, 1])), "RaggedDot", 1),
}


def gradient(layer, policy):
    block = jax.checkpoint(lambda x, _: (jnp.tanh(layer(2 * x)), None), policy=policy)
    return jax.jit(jax.grad(lambda x: jax.lax.scan(block, x, length=2)[0].sum()))


def count(fn, x, operation):
    eqns = equations(fn.trace(x).jaxpr.jaxpr)
    return sum(type(eqn.params.get("operation")).__name__ == operation for eqn in eqns if eqn.primitive.name == "jbs")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_saved_operation_runs_once(name, kind):
    (layer, operation, backward), mesh = LAYERS[name], mesh_of(kind)
    with jax.set_mesh(mesh):
        (x,) = put(mesh, [X], [jax.P("data")])
        assert count(gradient(layer, save_only_these_names(name)), x, operation) == 1 + backward
        assert count(gradient(layer, save_only_these_names(*LAYERS.keys() - {name})), x, operation) == 2 + backward


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_saving_changes_no_gradient(name):
    layer = LAYERS[name][0]
    assert_same(gradient(layer, save_only_these_names(name))(X), gradient(layer, None)(X))


def test_attention_saves_its_output_once():
    layer, policy = LAYERS["jbs.attention"][0], save_only_these_names("jbs.attention")
    _, pullback = jax.vjp(jax.checkpoint(lambda x: jnp.tanh(layer(x)), policy=policy), X)
    assert sum(leaf.size == X.size for leaf in jax.tree.leaves(pullback)) == 2  # the input is the other
