"""The order in which Hopper's kernel takes the 64-row tiles of a sparse operand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs.core.operand import Operand

pytestmark = pytest.mark.compile  # Importing Hopper's backend needs Triton.


def work_items_of(mask, block, rows=None, transposed=False):
    from jbs.ops.matmul import hopper_row_order

    shape = (rows or mask.shape[-2] * block, mask.shape[-1] * block)
    stored, shape = (mask.mT, shape[::-1]) if transposed else (mask, shape)
    order = hopper_row_order.row_tile_order(Operand(None, jbs.Layout.from_mask(stored, block, shape=shape), transposed))
    return order.reshape((*mask.shape[:-2], -1, 2))


@settings(max_examples=40)
@given(st.integers(1, 20_000), st.sampled_from([64, 128, 256]), st.sampled_from([0, 0.1, 0.6, 1]), st.booleans())
def test_each_tile_comes_once_and_the_longest_work_items_first(rows, block, density, transposed):
    masks = np.random.default_rng(rows).random((2, -(-rows // block), 20)) < density
    for mask, items in zip(masks, work_items_of(masks, block, rows, transposed), strict=True):
        assert sorted(items.ravel()) == list(range(-(-rows // 128) * 2))
        upper, lower = np.pad(mask, ((0, 1), (0, 0)))[items.T * 64 // block]
        steps = (upper | lower).sum(-1).tolist()
        assert steps == sorted(steps, reverse=True)
        assert block == 64 or (items[:, 0] * 64 // block == items[:, 1] * 64 // block).all()


def test_block_rows_with_the_same_columns_share_a_work_item(rng):
    mask = rng.permutation((rng.random((50, 200)) < 0.2).repeat(2, 0))
    upper, lower = mask[work_items_of(mask, 64).T]
    np.testing.assert_array_equal(upper, lower)
