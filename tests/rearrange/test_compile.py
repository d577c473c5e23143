"""Compiles the portable kernels of the rearranging operations for Ampere and Hopper, without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.compiling import EACH_GPU

pytestmark = [pytest.mark.compile, EACH_GPU]


def test_small_batch_indices_are_not_packed_in_pairs(compile_all):
    layout = jbs.Layout.from_mask(np.array([[[0, 1], [1, 1]], [[0, 0], [0, 0]]], bool), (32, 16), shape=(40, 20))
    blocks = jax.ShapeDtypeStruct((2, 2, 3, 32, 16), jnp.float32)
    assert compile_all(lambda blocks: jbs.repeat(jbs.BlockSparse(blocks, layout), 3, 1).blocks, blocks) == {
        "rearrange_kernel"
    }
