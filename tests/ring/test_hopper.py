"""Rings whose steps take Hopper's kernels, against `jbs.attention` on the whole sequence."""

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.ops.attention.ring import schedule
from tests.programs.contexts import kernels_in
from tests.ring.checks import ring
from tests.support.meshes import with_gradients
from tests.support.reference import TOLERANCE, assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper", "ranks_axis")]
LENGTH = 4 * 4096
IDS = np.arange(LENGTH)[None] // 5000
CASES = {
    "causal": (masks.causal(), None, {}),
    "documents": (masks.causal(), IDS, {}),
    "window": (masks.window(5000), None, {}),
    "soft cap": (masks.causal(), IDS, {"softcap": 5.0}),
}


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("is_zigzag", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_in_a_scan(rng, monkeypatch, name, is_zigzag, chunks):
    monkeypatch.setattr(schedule, "_LEAST_CHUNK", 4096 // chunks)
    jax.clear_caches()
    (mask, ids, options), order = CASES[name], jbs.zigzag(LENGTH, 4) if is_zigzag else np.arange(LENGTH)
    in_a_ring = ring(
        mask, positions=order if is_zigzag else None, ids=None if ids is None else ids[:, order], **options
    )

    def ours(*qkv):
        return in_a_ring(*(x[:, order] for x in qkv))[:, np.argsort(order)]

    def whole(*qkv):
        return jbs.attention(*qkv, mask if ids is None else mask & masks.segments(ids), **options)

    qkv = [rng.standard_normal((2, 1, LENGTH, heads, 128), np.float32).astype("bfloat16") for heads in (4, 2, 2)]
    steps = [jax.jit(with_gradients(lambda *x, fn=fn: jax.lax.map(lambda x: fn(*x), x))) for fn in (ours, whole)]
    assert "hopper_attention" in kernels_in(steps[0].lower(*qkv))
    for actual, expected in zip(*(jax.tree.leaves(step(*qkv)) for step in steps), strict=True):
        assert_close(actual, np.asarray(expected, np.float64), 4 * TOLERANCE["bfloat16"], floor=0.5)
