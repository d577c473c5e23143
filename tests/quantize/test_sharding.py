"""MX4 with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import pytest

from jbs import mx4
from tests.support.sharding import DENSE, check_batch_axes

CASES = {
    "mx4": (lambda x: mx4.dequantize(mx4.quantize(x)), DENSE),
}


@pytest.mark.quick(kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)
