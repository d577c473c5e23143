"""`kernels_used` answers for a named GPU on any machine, and says why work misses the fast path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def attention(mask=None, tokens=4096, heads=16, size=128, dtype="bfloat16", **options):
    return functools.partial(jbs.attention, mask=mask, **options), *[shaped(tokens, heads, size, dtype=dtype)] * 3


def spmm(block=128, rows=8192, inner=8192, dtype="bfloat16"):
    layout = jbs.layouts.banded((inner, 8192), block, 1, 1)
    blocks = shaped(layout.capacity, block, block, dtype=dtype)
    return lambda x, w: x @ jbs.BlockSparse(w, layout), shaped(rows, inner, dtype=dtype), blocks


def sddmm(layout, inner=128):
    rows, columns = layout.shape
    return functools.partial(jbs.matmul, out_layout=layout), shaped(rows, inner), shaped(inner, columns)


def ragged_dot(rows=65536, groups=64, columns=1024):
    return jbs.ragged_dot, shaped(rows, 512), shaped(groups, 512, columns), shaped(groups, dtype="int32")


def scatter(columns):
    layout = jbs.Layout.full((16, columns), 16)

    def send(x, index):
        return jbs.scatter(jbs.BlockSparse(x, layout), jbs.BlockSparse(index, layout), -1, layout)

    return send, shaped(layout.capacity, 16, 16), shaped(layout.capacity, 16, 16, dtype="int32")


FAST = {
    "hopper_attention_kernel": attention,
    "hopper_spmm_kernel": spmm,
    "hopper_sddmm_kernel": lambda: sddmm(jbs.Layout.full((8192, 8192), 128)),
    "hopper_ragged_dot_kernel": ragged_dot,
    "scatter_window_kernel": lambda: scatter(1024),
}
REFUSED = {
    "must be bfloat16 or float16, and are float32": lambda: attention(dtype="float32"),
    "from 40 up, and one is 100": lambda: attention(size=100),
    "128 keys, and one side has 127": lambda: attention(tokens=127),
    "264 tiles of 128 queries, and have 64": lambda: attention(heads=2),
    "with a score function or dropout": lambda: attention(jbs.Layout.full((4096, 4096), 64), softcap=30.0),
    "a bias must not be a BlockSparse": lambda: attention(
        bias=jbs.BlockSparse(np.ones((32, 128, 128), "f"), jbs.layouts.banded((4096, 4096), 128, 0, 0))
    ),
    "only two alternatives": lambda: attention(masks.causal() | masks.segments(np.arange(4096) // 9)),
    "layout's blocks must be at least 64, and one is 32": lambda: attention(jbs.Layout.full((4096, 4096), 32)),
    "and one is float32": lambda: spmm(dtype="float32"),
    "a multiple of 8, and one is 8191": lambda: spmm(inner=8191),
    "a block must be at least 64, and one is 32": lambda: spmm(block=32),
    "whole blocks of 128, and has size 8,184": lambda: spmm(inner=8184),
    "528 tiles of 128 x 256, and fills 128": lambda: spmm(rows=512),
    "sparse result must be whole blocks": lambda: sddmm(jbs.Layout.full((8184, 8192), 128)),
    "must store 256 entries on average": lambda: sddmm(jbs.layouts.banded((8192, 8192), 64, 0, 0)),
    "sums of over 2,048 terms": lambda: sddmm(jbs.Layout.full((8192, 8192), 128), inner=4096),
    "32 rows on average, and have 16": lambda: ragged_dot(groups=4096),
    "side of 520 up to a multiple of 256": lambda: ragged_dot(columns=520),
}


@pytest.mark.parametrize("kernel", FAST)
def test_work_on_the_fast_path_has_no_refusal(kernel):
    used = jbs.kernels_used(*FAST[kernel](), gpu="H100")
    assert kernel in used
    assert used.refusals == []
    assert repr(used) == repr(list(used))


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_its_cause(reason):
    used = jbs.kernels_used(*REFUSED[reason](), gpu="H100")
    assert used
    assert not set(used) & set(FAST)
    (refusal,) = used.refusals
    assert reason in refusal
    assert refusal in repr(used)


def test_each_gradient_chooses_for_itself():
    attend, *args = attention(jbs.Layout.full((4096, 4096), 64), size=64, reproducible=False)
    used = jbs.kernels_used(jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2)), *args, gpu="H200")
    assert {"hopper_attention_kernel", "hopper_attention_dq_kernel", "attention_dkv_kernel"} <= set(used)
    fused, keys = used.refusals
    assert "reproducible=False" in fused
    assert "gradients of k and v: a layout's blocks must be at least 128" in keys


def test_one_jitted_function_is_answered_for_each_gpu_and_backend():
    attend, *args = attention()
    jitted = jax.jit(attend)
    for _ in range(2):
        assert "hopper_attention_kernel" in jbs.kernels_used(jitted, *args, gpu="H100")
        on_ampere = jbs.kernels_used(jitted, *args, gpu="A100")
        assert on_ampere == ["attention_kernel"]
        assert "compute capability 9.0, and has 8.0" in on_ampere.refusals[0]
        with jbs.use_backend("xla"):
            assert jbs.kernels_used(jitted, *args, gpu="H100") == []


def test_asking_leaves_later_calls_right():
    x = jnp.zeros((3, 4))
    jitted = jax.jit(jbs.entropy_from_logits)
    expected = [] if jbs.current_backend() == "xla" else ["logit_moments_kernel"]
    assert jbs.kernels_used(jitted, x) == expected
    np.testing.assert_allclose(jitted(x), np.log([4] * 3), rtol=1e-6)
    assert jbs.kernels_used(jitted, x) == expected


@pytest.mark.parametrize("gpu", ["h100", 90, jnp.ones(2)], ids=["case", "number", "array"])
def test_an_unknown_gpu_is_refused(gpu):
    with pytest.raises(ValueError, match="gpu must be one of 'A100', 'A10', 'L40S', 'H100'"):
        jbs.kernels_used(jnp.sin, 1.0, gpu=gpu)
