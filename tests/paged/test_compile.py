"""Compiles the kernels of paged attention down to machine code, without a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.core.device import BY_NAME, HOPPER
from tests.support.compiling import compile_kernels

pytestmark = pytest.mark.compile

DECODE = {"paged_work_list_kernel", "paged_decode_kernel", "paged_merge_kernel"}
SLOPES = np.ones(32, np.float32)
OPTIONS = {
    "plain": {},
    "window or prefix": {"mask": masks.window(1000) | masks.prefix(4), "sinks": SLOPES},
    "soft cap and ALiBi": {"softcap": 30.0, "alibi_slopes": SLOPES},
    "functions": {
        "mask": masks.from_mod(lambda b, h, i, j: (i - j + b) % 7 > 0),
        "score_mod": lambda x, b, h, i, j: x + jnp.asarray(SLOPES)[(i - j) % 32],
    },
}


def serving(size=128, page=16, dtype="bfloat16", cached=None, value_size=None, tokens=2048, **options):
    """A call and its arguments. With `value_size`, there is one key head with a shared latent."""

    def attend(q, pool, *tables):
        return jbs.paged_attention(q, pool, None if value_size else pool, *tables, value_size=value_size, **options)

    pool = jax.ShapeDtypeStruct((4096, page, 1 if value_size else 8, size), cached or dtype)
    tables = [jax.ShapeDtypeStruct(shape, "int32") for shape in ((64, 8192 // page), (64,), (65,))[: 2 + (tokens > 64)]]
    return attend, (jax.ShapeDtypeStruct((tokens, 32, size), dtype), pool, *tables)


PORTABLE = {
    "plain": {},
    "E4M3": {"cached": "float8_e4m3fn", "page": 1},
    "E5M2": {"cached": "float8_e5m2", "dtype": "float32", "size": 40},
    "wide": {"size": 256, "dtype": "float16", **OPTIONS["window or prefix"]},
    "TF32": {"dtype": "float32", "precision": "default", **OPTIONS["soft cap and ALiBi"]},
    "functions": {"size": 64, **OPTIONS["functions"]},
    "latent": {"size": 576, "value_size": 512},
    "float8 latent": {"size": 576, "value_size": 512, "cached": "float8_e4m3fn"},
}


@pytest.mark.quick(name="E4M3", gpu="A10")
@pytest.mark.parametrize(
    ("name", "gpu"),
    [*((name, gpu) for name in PORTABLE for gpu in ("A10", "H100")), ("E4M3", "B200"), ("wide", "A100")],
)
def test_the_portable_kernels_fit(name, gpu):
    kernels = compile_kernels(*serving(**PORTABLE[name]), BY_NAME[gpu], "portable", has_gradient=False)
    assert {kernel.name for kernel in kernels} == DECODE | {"paged_prefill_kernel"}
    for kernel in kernels:
        kernel.assemble()


FAST = {
    **OPTIONS,
    "heads of 64 in pages of 8": {"size": 64, "page": 8},
    "heads of 256 in pages of 256": {"size": 256, "page": 256, **OPTIONS["window or prefix"]},
    "latent": {"size": 576, "value_size": 512, "tokens": 64},
    "latent with functions": {"size": 576, "value_size": 512, **OPTIONS["functions"]},
}


@pytest.mark.quick(name="latent")
@pytest.mark.parametrize("name", FAST)
def test_hoppers_kernel_fits(name):
    kernels = compile_kernels(*serving(**FAST[name]), HOPPER, "triton", has_gradient=False)
    (report,) = (kernel.assemble()[0] for kernel in kernels if kernel.name == "hopper_paged_attention_kernel")
    assert "serialized" not in report, report
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"page": 4}, "a page must hold at least 8 tokens"),
        ({"cached": "float8_e4m3fn"}, "must not be float8"),
        ({"size": 160}, "at most 128, or from 168 to 256"),
        ({"size": 192, "value_size": 128}, "a value_size over 256"),
    ],
)
def test_the_fast_path_says_why_it_is_not_taken(options, reason):
    attend, arguments = serving(**options)
    with jbs.use_backend("triton"):
        used = jbs.kernels_used(attend, *arguments, gpu="H100")
    assert set(used) == DECODE | {"paged_prefill_kernel"}
    assert reason in str(used.refusals)
