"""The operations on logits with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import numpy as np
import pytest

import jbs
from tests.support.sharding import BATCH, COLUMNS, check_batch_axes, check_vmap, integers

CASES = {
    "entropy": (lambda x, t: jbs.entropy_from_logits(x, temperature=t), COLUMNS, [np.float32(0.7)]),
    "log-probabilities": (jbs.log_probs_and_entropy, COLUMNS, integers(32, *BATCH, 3)),
}


@pytest.mark.quick(name="log-probabilities", kind="shard_map")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["entropy"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)
