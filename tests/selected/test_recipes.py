"""The recipes of MoBA and DeepSeek's sparse attention, against dense attention under the papers' masks.

The scorers get small integers. Their scores are then exact, so rounding changes no choice, and a tie goes to the lower
index on both sides.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.selected.recipes import deepseek_sparse_attention, moba
from tests.support.reference import Input, check


def small_integers(rng, shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


def best(scores, count):
    """True at each row's `count` highest scores."""
    return np.argsort(np.argsort(-scores, kind="stable")) < count


def dense(q, k, v, visible, scale):
    """k and v have as many heads as q, and `visible` is `[..., heads, T, S]`."""
    scores = jnp.where(visible, jnp.einsum("...tnh,...snh->...nts", q, k) * scale, -jnp.inf)
    return jnp.einsum("...nts,...snh->...tnh", jax.nn.softmax(scores), v)


def moba_mask(q, k, block, num_blocks):
    length = q.shape[-3]
    own, blocks = np.arange(length) // block, np.arange(-(-length // block))
    means = np.stack([k[..., own == b, :, :].mean(-3, dtype=np.float64) for b in blocks], -3)
    scores = np.einsum("...tnh,...bnh->...ntb", q, means)
    scores = np.where(blocks == own[:, None], np.inf, np.where(blocks < own[:, None], scores, -np.inf))
    return best(scores, num_blocks)[..., own] & np.tri(length, dtype=bool)


@pytest.mark.quick(length=75)
@pytest.mark.parametrize(
    ("batch", "length", "key_heads", "block", "num_blocks"),
    [((2,), 75, 2, 8, 3), ((), 128, 4, 16, 4), ((), 40, 1, 16, 1), ((), 40, 4, 16, 5), ((), 5, 2, 8, 2)],
)
def test_moba(rng, batch, length, key_heads, block, num_blocks):
    q, k = (small_integers(rng, (*batch, length, heads, 16)) for heads in (4, key_heads))
    visible = moba_mask(q, k.repeat(4 // key_heads, -2), block, num_blocks)

    def reference(q, k, v):
        return dense(q, k.repeat(4 // key_heads, -2), v.repeat(4 // key_heads, -2), visible, 16**-0.5)

    v = Input.random(rng, (*batch, length, key_heads, 24))
    check(functools.partial(moba, block=block, num_blocks=num_blocks), reference, Input(q), Input(k), v)


@pytest.mark.quick(length=50)
@pytest.mark.parametrize(("batch", "length", "num_selected"), [((2,), 50, 12), ((), 130, 32), ((), 9, 16)])
def test_deepseek_sparse_attention(rng, batch, length, num_selected):
    indexer = index_q, index_k, weights = [small_integers(rng, (*batch, length, *x)) for x in ((3, 16), (16,), (3,))]
    scores = np.einsum("...tj,...tjs->...ts", weights, np.einsum("...tjd,...sd->...tjs", index_q, index_k).clip(0))
    causal = np.tri(length, dtype=bool)
    visible = best(np.where(causal, scores, -np.inf), num_selected) & causal

    def reference(q, latent, *_):
        keys = jnp.broadcast_to(latent[..., None, :], q.shape)
        return dense(q, keys, keys[..., :32], visible[..., None, :, :], 0.2)

    recipe = functools.partial(deepseek_sparse_attention, num_selected=num_selected, value_size=32, scale=0.2)
    q, latent = (Input.random(rng, (*batch, length, *x)) for x in ((4, 40), (40,)))
    check(recipe, reference, q, latent, *map(Input, indexer))


@pytest.mark.once
@pytest.mark.parametrize("recipe", [moba, deepseek_sparse_attention])
def test_a_recipe_is_under_30_lines(recipe):
    assert len(inspect.getsourcelines(recipe)[0]) < 30
