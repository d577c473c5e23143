"""Compiles the portable kernels of embedding lookups and updates for Ampere and Hopper, without a GPU."""

import re

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import HOPPER
from tests.support.compiling import EACH_GPU, compile_kernels

pytestmark = [pytest.mark.compile, EACH_GPU]


@pytest.mark.quick(widths=(1028,), device=HOPPER)
@pytest.mark.parametrize(("dtype", "widths"), [("float32", (128, 3)), ("bfloat16", (1028,))], ids=str)
def test_embedding_bags(compile_all, dtype, widths):
    tables = jbs.embedding.Tables(tuple(jax.ShapeDtypeStruct((2**25, w), dtype) for w in widths), (0, len(widths) - 1))
    opt = jbs.embedding.rowwise_adagrad(0.1) if dtype == "float32" else jbs.embedding.sgd(0.1)

    def train(tables, weights):
        request = jbs.embedding.Request(jnp.arange(2048), jnp.arange(0, 2049, 32), weights)
        result = jbs.embedding.lookup(tables, request, mode="mean")
        tables, request, cotangent = jax.lax.stop_gradient((tables, request, result))
        return result, opt.update(tables, opt.init(tables), request, cotangent)[0]

    names = compile_all(train, tables, jax.ShapeDtypeStruct((2048,), jnp.float32))
    assert names == {
        f"{name}_kernel" for name in ("lookup", "lookup_pieces", "weight_gradient", "partial_sums", "row_sums")
    }


@pytest.mark.quick(is_plain=True, device=HOPPER)
@pytest.mark.parametrize("is_plain", [True, False])
def test_swept_lookups_keep_to_their_registers(device, is_plain):
    def look_up(table, indices):
        options = {} if is_plain else {"weights": indices.astype(jnp.float32), "mode": "mean"}
        return jbs.embedding_bag(table, indices, jnp.arange(0, 2**19 + 1, 32), **options)

    args = jax.ShapeDtypeStruct((10**6, 128), jnp.float32), jax.ShapeDtypeStruct((2**19,), jnp.int32)
    (kernel,) = (x for x in compile_kernels(look_up, args, device, "portable") if x.name == "lookup_kernel")
    report, code = kernel.assemble(disassembles=True)
    assert "REDUX.MIN" in code
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 16
