"""Compiles the kernels of selected attention and of `top_keys` down to machine code, without a GPU."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs import masks
from jbs.core.device import BY_NAME, HOPPER, assume
from tests.selected.checks import BLOCK_GRADIENTS, BY_BLOCK, BY_TOKEN, KEY_GRADIENTS
from tests.support.compiling import compile_kernels, lower_for_cuda, with_gradient

pytestmark = pytest.mark.compile


def attending(heads, size, block, n, dtype="bfloat16", value_size=None, latent=False, shape=(8192, 8192), **options):
    """A call and its arguments."""

    def attend(q, k, v, indices, ids):
        mask = masks.segments(ids[: shape[0]], ids) & masks.from_mod(lambda b, h, i, j: (i - j) % 7 > 0)
        given = {"block": block, "value_size": value_size, "mask": mask if options.get("is_causal") else None}
        return jbs.selected_attention(q, k, None if latent else v, indices, **given, **options)

    shapes = (shape[0], heads[0], size), (shape[1], heads[1], size), (shape[1], heads[1], value_size or size)
    integers = [jax.ShapeDtypeStruct(x, jnp.int32) for x in ((shape[0], heads[1], n), shape[1:])]
    return attend, (*(jax.ShapeDtypeStruct(x, dtype) for x in shapes), *integers)


BLOCKS, KEYS = BY_BLOCK | BLOCK_GRADIENTS, BY_TOKEN | KEY_GRADIENTS
LATENT = {"size": 576, "value_size": 512, "latent": True, "block": 1, "n": 2048}
PORTABLE = {
    "NSA": (attending((64, 4), 128, 64, 16, is_causal=True), BLOCKS),
    "MoBA": (attending((16, 16), 128, 128, 16, "float16"), BLOCKS),
    "wide blocks": (attending((4, 2), 256, 128, 8), BLOCKS),
    "wide blocks in float32": (attending((4, 2), 256, 128, 8, "float32"), BLOCKS),
    "blocks in TF32": (attending((8, 2), 128, 128, 8, "float32", precision="default"), BLOCKS),
    "narrow blocks": (attending((3, 1), 24, 16, 8), BLOCKS),
    "a large group on blocks": (attending((128, 1), 256, 32, 8), BY_TOKEN | BLOCK_GRADIENTS),
    "keys": (attending((32, 2), 128, 1, 512, "float16", is_causal=True), KEYS),
    "keys in TF32": (attending((128, 1), 128, 4, 64, "float32", precision="default"), KEYS),
    "the widest keys": (attending((128, 1), 576, 64, 8, value_size=512), KEYS),
    "the widest keys in float32": (attending((32, 1), 576, 1, 256, "float32", 512), KEYS),
    "latent": (attending((128, 1), **LATENT), KEYS),
    "latent in float32": (attending((128, 1), dtype="float32", **LATENT), KEYS),
    "decoding": (attending((16, 1), 128, 64, 16, shape=(1, 8192)), BY_TOKEN | BLOCK_GRADIENTS | {"attention_merge"}),
}


def assembled(kernels):
    for kernel in kernels:
        kernel.assemble()
    return {kernel.name.removesuffix("_kernel") for kernel in kernels}


@pytest.mark.quick(name="narrow blocks", gpu="A10")
@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        *((name, gpu) for name in PORTABLE for gpu in ("A10", "H100")),
        ("NSA", "B200"),
        ("latent", "B200"),
        ("wide blocks", "A100"),
    ],
)
def test_the_portable_kernels_fit(name, gpu):
    call, expected = PORTABLE[name]
    if (name, gpu) == ("wide blocks in float32", "A10"):  # Not even 16 of these keys fit beside their gradients.
        expected = BY_BLOCK | KEY_GRADIENTS
    assert assembled(compile_kernels(*call, BY_NAME[gpu], "portable")) == expected


@pytest.mark.quick(heads=16, dtype="float16")
@pytest.mark.parametrize(
    ("heads", "dtype", "length"), [(128, "bfloat16", 8192), (16, "float16", 8192), (128, "bfloat16", 2)]
)
def test_hoppers_kernel_fits(heads, dtype, length):
    call = attending((heads, 1), dtype=dtype, shape=(length, 8192), **LATENT)
    kernels = compile_kernels(*call, HOPPER, "triton", has_gradient=False)
    (report,) = (kernel.assemble()[0] for kernel in kernels if kernel.name == "hopper_selected_latent_kernel")
    assert "serialized" not in report, report
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 256, report


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["A10", "H100"])
@pytest.mark.parametrize(
    ("size", "dtype", "block", "term"),
    [(128, "bfloat16", 1, "weights"), (576, "float16", 64, "lse"), (576, "float32", 128, "weights")],
)
def test_the_kernels_of_top_keys_fit(size, dtype, block, term, gpu):
    def select(q, k, per_query):
        return jbs.top_keys(q, k, 2048 // block, block=block, is_causal=True, relu=term != "lse", **{term: per_query})

    arguments = [jax.ShapeDtypeStruct(x, dtype) for x in ((2**15, 16, size), (2**15 // block, 1, size), (2**15, 16))]
    kernels = compile_kernels(select, arguments, BY_NAME[gpu], "portable", has_gradient=False)
    assert assembled(kernels) == {"key_scores", "top_k"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NSA", "latent"])
def test_no_array_is_much_larger_than_the_queries(name):
    """The keys of all the tokens would be 16 to 32 times as large."""
    attend, arguments = PORTABLE[name][0]
    with assume(HOPPER), jbs.use_backend("triton"):
        text = lower_for_cuda(with_gradient(attend), *arguments).as_text()
    sizes = [math.prod(map(int, shape.split("x")[:-1])) for shape in re.findall(r"tensor<((?:\d+x)+)", text)]
    assert max(sizes) <= 2 * arguments[0].size
