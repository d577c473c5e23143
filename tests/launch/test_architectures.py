"""The common calls compile for every generation of GPU, fit its shared memory, and assemble with CUDA 12.9 and 13.0."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.core.device import BY_NAME
from tests.support.compiling import compile_kernels, operands, ptxas_13

pytestmark = pytest.mark.compile

GPUS = {f"sm_{gpu.capability}": gpu for gpu in BY_NAME.values()}
LAYOUT, BLOCKS, DENSE = operands((128, 128), "bfloat16", 4096)
INDICES, OFFSETS = np.arange(4096, dtype=np.int32), np.arange(0, 4097, 8, dtype=np.int32)


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


# Each function, its arguments, and one kernel that it must have.
CALLS = {
    "attention": (functools.partial(jbs.attention, is_causal=True), [half(2, 4096, 16, 128)] * 3, "attention_dkv"),
    "matmul": (lambda x, blocks: x @ jbs.BlockSparse(blocks, LAYOUT), [DENSE, BLOCKS], "sddmm"),
    "ragged_dot": (lambda x, w: jbs.ragged_dot(x, w, [1024] * 4), [DENSE, half(4, 4096, 1024)], "ragged_dot_dw"),
    "softmax": (lambda x: jbs.softmax(jbs.to_sparse(x, LAYOUT)).blocks, [DENSE], "softmax_gradient"),
    "logits": (lambda x: jbs.log_probs_and_entropy(x, INDICES), [DENSE], "logit_gradient"),
    "embedding_bag": (lambda table: jbs.embedding_bag(table, INDICES, OFFSETS), [half(10**5, 128)], "row_sums"),
}


@pytest.mark.quick(call="matmul", architecture="sm_100")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("architecture", GPUS)
def test_a_common_call(architecture, call):
    fn, args, expected = CALLS[call]
    if call == "attention" and GPUS[architecture].is_hopper:
        expected = "attention_dqkv"
    kernels = compile_kernels(fn, args, GPUS[architecture], "triton")
    assert any(expected in kernel.name for kernel in kernels)
    for kernel in kernels:
        for ptxas in (None, ptxas_13()):
            assert f"for '{architecture}" in kernel.assemble(ptxas=ptxas)[0]
