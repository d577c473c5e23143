"""The router's top-k against a stable sort."""

import jax
import numpy as np
import pytest

from jbs.ops.moe.top_k import top_k

pytestmark = pytest.mark.slow


@pytest.mark.interpret(shape=(2, 3, 13), k=5)
@pytest.mark.parametrize(
    ("shape", "k"), [((2, 3, 13), 5), ((1,), 1), ((0, 4), 2), ((9, 128), 8), ((5, 7), 7), ((2, 4097), 3)], ids=str
)
def test_ties_and_infinities_go_to_the_lower_index(rng, shape, k):
    scores = rng.choice(np.float32([-np.inf, -np.inf, -np.inf, -3, -1e-30, 0, 0.5, np.inf]), shape)
    expected = np.argsort(-scores, stable=True)[..., :k].astype(np.int32)
    np.testing.assert_array_equal(jax.jit(top_k, static_argnums=1)(scores, k), expected, strict=True)


def test_a_row_with_nan_still_gets_different_experts_that_exist(rng):
    scores = np.where(rng.random((8, 13)) < np.linspace(0, 1, 8)[:, None], np.nan, rng.normal(size=(8, 13)))
    for row in np.asarray(top_k(np.float32(scores * rng.choice([-1, 1], (8, 13))), 6)):
        assert len(set(row) & set(range(13))) == 6
