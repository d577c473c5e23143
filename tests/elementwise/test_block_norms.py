"""`block_norms` of sparse and dense matrices."""

import numpy as np
import pytest

import jbs
from tests.elementwise.reference import dense_norms
from tests.support.reference import Input, check, with_an_empty_row


@pytest.mark.quick(dynamic=False, block=(64, 64))
@pytest.mark.once
@pytest.mark.parametrize("block", [None, (16, 16), (64, 64), (16, 128)])
def test_block_norms(rng, dynamic, block):
    x = with_an_empty_row(rng, (2, 70, 90), 32, dynamic)
    x.values[:, 32:64, :32] = 0
    check(lambda x: jbs.block_norms(x, block), lambda x: dense_norms(x, block or (32, 32)), x)
    if block and not dynamic:
        check(lambda x: jbs.block_norms(x, block), lambda x: dense_norms(x, block), Input(x.values.astype(np.float16)))
