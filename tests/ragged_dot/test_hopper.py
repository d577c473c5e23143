"""Hopper's kernels for `ragged_dot`, against float64 and the portable kernels. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.ragged_dot.checks import check_offset, check_ragged
from tests.support.hopper import fast_kernels, on

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]


RAGGED = {
    "every kind of group": ([0, 1, 130, 0, 64, 65, 128, 17, 0, 700], (1200, 512, 512), ((), ())),
    "one group takes all": ([0, 0, 1300], (1300, 512, 1024), ((), ())),
    "no group takes any": ([0, 0], (700, 512, 512), ((), ())),
    "partial tiles, no clusters": ([3, 500, 77], (601, 712, 216), ((), ())),
    "shared weights": ([[5, 200], [0, 301], [130, 20]], (301, 456, 504), ((3,), ())),
    "shared rows": ([[5, 200], [0, 301]], (301, 512, 512), ((), (2,))),
    "shared sizes": ([5, 200], (301, 512, 512), ((2, 1), (3,))),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_dot(rng, name, dtype):
    check_ragged(rng, *RAGGED[name], dtype, transform=on({"ragged_dot", "ragged_dot_dw"}))


def test_ragged_dot_with_bad_sizes(rng):
    options = {"meant": [0, 300, 400, 0], "transform": on({"ragged_dot", "ragged_dot_dw"})}
    check_ragged(rng, [-7, 300, 2**31 - 1, 9], (700, 512, 512), dtype="bfloat16", **options)


def test_ragged_dot_keeps_nan_in_its_group():
    is_bad = (np.arange(600) >= 500) | (np.arange(600) // 100 == 1)
    x, w = (
        jnp.where(is_bad[:, None], jnp.nan, jnp.ones((600, 512), jnp.bfloat16)),
        jnp.ones((3, 512, 512), jnp.bfloat16),
    )

    def both(x, w):
        out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, [100, 100, 300]), x, w)
        return out, *pullback(x)

    out, dx, dw = map(np.float32, on({"ragged_dot", "ragged_dot_dw"})(both)(x, w))
    for rows in (out, dx):
        np.testing.assert_array_equal(rows.T, np.tile(np.repeat([512, np.nan, 512, 512, 512, 0], 100), (512, 1)))
    np.testing.assert_array_equal(dw, np.array([100, np.nan, 300])[:, None, None] * np.ones((512, 512)))


@pytest.mark.parametrize(
    ("offset", "shape", "dtype", "result"),
    [(1, (1200, 512, 512), "bfloat16", None), (-1, (1200, 456, 504), "float16", "float32")],
    ids=["inside", "before the first group, into float32"],
)
def test_group_offset(rng, offset, shape, dtype, result):
    def transform(fn):
        def run(*args):
            assert "ragged_dot" in fast_kernels(fn, *args)
            return jax.jit(fn)(*args)

        return run

    check_offset(rng, [333, 1, 130, 0, 65, 600], offset, 4, shape, dtype, result=result, transform=transform)
