"""Compiles the portable kernels of attention for Ampere and Hopper, without a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.core.device import AMPERE, BY_NAME, HOPPER
from tests.masks.reference import RandomMasks
from tests.support.compiling import EACH_GPU, compile_kernels, operands

pytestmark = [pytest.mark.compile, EACH_GPU]


ATTENTION_KERNELS = {"attention_kernel", "attention_dq_kernel", "attention_dkv_kernel"}
MERGE = {"attention_merge_kernel"}
# The GPUs that a recipe and a head size leave short of work, and which so split the keys.
SPLIT = {
    ("lengths", 256): (AMPERE, HOPPER),
    ("causal", 192): (AMPERE, HOPPER),
    ("causal", 256): (HOPPER,),
    ("causal", 512): (AMPERE, HOPPER),
}
PLAN_KERNELS = {
    ("causal", "&", "documents"): {"attention_id_runs_kernel", "attention_plan_kernel"},
    "lengths": {"attention_plan_kernel"},
}
ATTENTION = [
    ("causal", 8192, 128, "bfloat16", "default"),
    (("causal", "&", "documents"), 8191, 64, "float16", "default"),
    ("lengths", 1, 256, "bfloat16", "default"),
    ("causal", 2048, 256, "bfloat16", "default"),
    ("dynamic_blocks", 2048, 100, "float32", "default"),
    ("window", 2048, 256, "float32", "highest"),
    ("causal", 2048, 192, "bfloat16", "default"),
    ("causal", 1, 512, "bfloat16", "default"),
]


@pytest.mark.quick(size=128, device=AMPERE)
@pytest.mark.parametrize(("recipe", "queries", "size", "dtype", "precision"), ATTENTION, ids=map(str, ATTENTION))
def test_attention(compile_all, device, rng, recipe, queries, size, dtype, precision):
    shape = (queries, max(queries, 2048))
    mask, _ = RandomMasks(rng, shape)(recipe)
    q, k = (jax.ShapeDtypeStruct((length, heads, size), dtype) for length, heads in zip(shape, (8, 2), strict=True))
    kernels = compile_all(lambda *qkv: jbs.attention(*qkv, mask, precision=precision), q, k, k)
    merge = MERGE if device in SPLIT.get((recipe, size), ()) else set()
    assert kernels == ATTENTION_KERNELS | merge | PLAN_KERNELS.get(recipe, set())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_widest_heads_fit_in_the_least_shared_memory(device, dtype):
    q, v = (jax.ShapeDtypeStruct((1024, 2, size), dtype) for size in (576, 512))
    for gpu in (device, BY_NAME["L40S"]):
        assert compile_kernels(functools.partial(jbs.attention, is_causal=True), (q, q, v), gpu, "portable")


@pytest.mark.quick(device=HOPPER)
def test_attention_with_every_feature(compile_all, rng):
    q = jax.ShapeDtypeStruct((512, 2, 128), jnp.bfloat16)
    bias, table = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 512), (2, 9, 128)))

    def attend(q, bias, table):
        per_head, positions = table[:, 0, 0], np.arange(512)
        options = {"scale": per_head[0], "softcap": per_head[1], "sinks": per_head, "alibi_slopes": per_head}
        options |= {"relative": jbs.Relative(table, positions, positions, -4, 4), "dropout_key": jax.random.key(0)}
        return jbs.attention(q, q, q, bias > 0, bias=bias, dropout_rate=0.1, **options)

    assert compile_all(attend, q, bias, table) == ATTENTION_KERNELS | MERGE | {
        "attention_dparams_kernel",
        "attention_dbias_kernel",
    }


@pytest.mark.slow
def test_attention_that_searches_layouts(compile_all, rng):
    q = jax.ShapeDtypeStruct((512, 2, 64), jnp.bfloat16)
    mask, _ = RandomMasks(rng, (512, 512), heads=2)((("dynamic_blocks", "|", "tokens"), "&", "head_blocks"))
    layout, blocks, _ = operands((32, 32), jnp.float32, 512, dynamic=True)

    def attend(q, blocks):
        return jbs.attention(q, q, q, mask, bias=jbs.BlockSparse(blocks, layout))

    assert compile_all(attend, q, blocks) == ATTENTION_KERNELS | MERGE | {"attention_dbias_kernel"}
