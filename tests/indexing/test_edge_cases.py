"""`gather` and `scatter`, with the row and rearranging operations around them, past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.marks import HUGE


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    "shape",
    [(65_537, 16, 32), pytest.param((33, 8192, 8192), marks=[pytest.mark.gpu, HUGE])],
    ids=["batches", "elements"],
)
def test_rows_indexing_and_moves_past_16_and_31_bits(shape):
    if shape[1] > 16 and jax.devices()[0].memory_stats()["bytes_limit"] < 50 * 2**30:
        pytest.skip("needs 50 GiB of GPU memory")
    layout, width = jbs.Layout.full(shape[1:], min(shape[1], 128)), shape[2]
    u, v = jnp.zeros(shape[:2], jnp.bfloat16).at[-1, -1].set(1), jnp.zeros(width, jnp.bfloat16)
    x = jbs.broadcast_add(u, v, layout)  # ones in the last row of the last matrix
    positions = jnp.arange(width, dtype=jnp.int32)
    reversal = jbs.broadcast_sub(jnp.full(shape[1], width - 1, jnp.int32), positions, layout)
    for step in (
        lambda: jbs.gather(x, reversal, -1),
        lambda: jbs.scatter(x, reversal, -1, layout),
        lambda: jbs.merge(jbs.split(x, 2)),
    ):
        np.testing.assert_array_equal(jbs.row_sum(step()), u * width)
