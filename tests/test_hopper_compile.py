"""Which work Hopper's kernels take, and that they compile to something that fits. The interpreter cannot run them."""

import functools
import inspect
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compile_kernels, lower_for_cuda, with_gradient, without_a_plugin
from mask_twins import Twins
from reference import Pattern

import jbs
from jbs import masks
from jbs.backends.device import AMPERE, HOPPER, assume
from jbs.ops.linear import linear

pytestmark = pytest.mark.compile

FORWARD, QUERIES, KEYS, FUSED = (
    f"hopper_{name}_kernel" for name in ("attention", "query_gradient", "key_gradient", "fused_gradient")
)
WALK, SAMPLE = "hopper_walk_kernel", "hopper_sample_kernel"


def check_queries_are_kept(code):
    """No instruction in a loop over tiles may write to the registers that hold the queries."""
    branches = re.finditer(r"BRA `\((\.L_x_\d+)\)", code)
    bodies = [code[code.index(f"{branch[1]}:") : branch.start()] for branch in branches]
    loops = [body for body in bodies if "HGMMA" in body and "LDSM" not in body and "EXIT" not in body]
    assert loops
    for loop in loops:
        firsts = re.findall(r"HGMMA\S* R\d+, R(\d+), gdesc\[UR\d+\],", loop)
        held = {int(first) + offset for first in firsts for offset in range(4)}
        assert held
        assert not held & set(map(int, re.findall(r"\*/\s+(?:@\S+ )?[A-Z][\w.]* R(\d+),", loop)))


def check_fit(fn, args, expected, spills=0):
    """`spills` is the most bytes that a thread may spill."""
    kernels = [x for x in compile_kernels(fn, args, HOPPER, "triton") if x.name.startswith("hopper_")]
    assert {kernel.name for kernel in kernels} == expected
    for kernel in kernels:
        report, code = kernel.assemble(kernel.name == FORWARD)
        if code:
            check_queries_are_kept(code)
        assert "serialized" not in report, report
        assert "ignored" not in report, report
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= spills, report
        sharing = 2**16 // (32 * kernel.warps * int(re.search(r"Used (\d+) registers", report)[1]))
        assert sharing * (kernel.shared_memory + 1024) <= HOPPER.shared_memory + 1024, report


def tokens(length=4096, sizes=(128, 128), heads=(16, 16), dtype="bfloat16", batch=1):
    shapes = zip((heads[0], heads[1], heads[1]), (sizes[0], *sizes), strict=True)
    return [jax.ShapeDtypeStruct((batch, length, *shape), dtype) for shape in shapes]


def blocks(block, length=4096, **options):
    return Pattern.random(np.random.default_rng(0), (length, length), block, 0.1, **options).layout


def documents(length):
    return Twins(np.random.default_rng(0), (length, length))(("causal", "&", "documents"))[0]


# Masks with ids or several bounds spill a few values.
ATTENTION = {
    "causal": (masks.causal, {}, {FORWARD, QUERIES, KEYS}, 0),
    "documents": (lambda: documents(4001), {"length": 4001}, {FORWARD, QUERIES, KEYS}, 256),
    "ragged, grouped": (
        lambda: masks.window(100) & masks.lengths(jnp.arange(4), jnp.arange(4)),
        {"length": 4001, "sizes": (40, 64), "heads": (16, 4), "dtype": "float16", "batch": 4},
        {FORWARD, QUERIES, KEYS},
        256,
    ),
    "prefix": (lambda: masks.causal() | masks.prefix(jnp.arange(1)), {}, {FORWARD, QUERIES, KEYS}, 256),
    "blocks of 128": (lambda: blocks(128, dynamic=True), {"sizes": (128, 64)}, {FORWARD, QUERIES, KEYS}, 0),
    "blocks of 64": (lambda: blocks(64), {"sizes": (64, 64)}, {FORWARD, QUERIES}, 0),
    "blocks of 64, wide heads": (lambda: blocks(64), {}, {FORWARD}, 0),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_fits(name):
    mask, shapes, expected, spills = ATTENTION[name]
    check_fit(functools.partial(jbs.attention, mask=mask()), tokens(**shapes), expected, spills)


def test_the_fused_backward_pass_fits():
    check_fit(functools.partial(jbs.attention, is_causal=True, reproducible=False), tokens(), {FORWARD, FUSED})


def product(block, rows=8192, dtype="bfloat16", size=8192, dynamic=False, **options):
    """A dense matrix times a sparse one that is half full, and its arguments."""
    layout = Pattern.random(np.random.default_rng(0), (size, size), block, 0.5, dynamic).layout
    shapes = (rows, size), (layout.capacity, *layout.block)
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return lambda x, stored: jbs.matmul(x, jbs.BlockSparse(stored, layout), **options), args


@pytest.mark.parametrize(
    ("block", "options"), [(128, {}), (64, {"dtype": "float16"}), ((256, 64), {"dynamic": True})], ids=str
)
def test_products_fit(block, options):
    check_fit(*product(block, 2048, size=16384, **options), {WALK, SAMPLE})


@pytest.mark.parametrize("block", [64, 128])
def test_a_product_with_a_bias_fits(block):
    layout = blocks(block, 16384, dynamic=True)
    shapes = (2048, 16384), (layout.capacity, block, block), (16384,)
    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    check_fit(lambda x, stored, bias: linear(x, jbs.BlockSparse(stored, layout), bias, None), args, {WALK, SAMPLE})


@pytest.mark.parametrize(("rows", "cluster"), [(4096, 2), (2304, 1), (4352, 2)])
def test_programs_that_share_loads_are_launched_together(rows, cluster):
    fn, args = product(128, rows)
    with without_a_plugin() as kernels, assume(HOPPER), jbs.use_backend("triton"):
        lower_for_cuda(fn, *args)
    assert (kernels[-1].name, kernels[-1].cluster) == (WALK, cluster)
    code = kernels[-1].assemble(disassembles=True)[1]
    assert ("MULTICAST" in code) == ("UCGABAR" in code) == ("mapa" in kernels[-1].ptx) == (cluster == 2)


@pytest.mark.parametrize("between", ["ret;", "$L__BB0_1:\n@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"])
def test_an_amendment_that_finds_no_instruction_is_an_error(between):
    from jbs_kernels.hopper.amendments import amend

    with pytest.raises(RuntimeError, match="arrive_twice"):
        amend(f"/* amend arrive_twice */\n{between}")


def chosen(fn, args, device=HOPPER, backend="triton"):
    """The names of Hopper's kernels among those of `fn` and its gradient. None is compiled."""
    names = set()

    def record(*_, kernel, out_type, **__):
        names.add(kernel.__name__)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_type)

    with mock.patch("jax_triton.triton_call", record), assume(device), jbs.use_backend(backend):
        lower_for_cuda(with_gradient(fn), *args)
    assert names
    return {name for name in names if name.startswith("hopper_")}


PORTABLE_ATTENTION = {
    "float32": ({}, {"dtype": "float32"}),
    "heads of 32": ({}, {"sizes": (32, 32)}),
    "heads of 256": ({}, {"sizes": (128, 256)}),
    "heads that TMA cannot address": ({}, {"sizes": (100, 100)}),
    "short": ({}, {"length": 128, "batch": 64}),
    "too few lines": ({}, {"heads": (2, 2)}),
    "soft cap": ({"softcap": 30.0}, {}),
    "negative scale": ({"scale": -1.0}, {}),
    "ALiBi": ({"alibi_slopes": np.ones(16, "f")}, {}),
    "bias": ({"bias": np.ones((1, 4096), "f")}, {}),
    "dropout": ({"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}, {}),
    "boolean mask": ({"mask": np.ones((1, 4096), bool)}, {}),
    "small blocks": ({"mask": blocks(32)}, {}),
}


def experts(rows=65536, shape=(64, 2048, 1024), dtype="bfloat16", batch=()):
    sizes = jnp.zeros((*batch, shape[0]), jnp.int32)
    args = [jax.ShapeDtypeStruct(x, dtype) for x in ((*batch, rows, shape[1]), shape)]
    return lambda x, w: jbs.ragged_dot(x, w, sizes), args


@pytest.mark.parametrize(
    "options",
    [{}, {"rows": 9999, "shape": (7, 1480, 1208), "dtype": "float16", "batch": (3,)}],
    ids=["whole", "ragged"],
)
def test_ragged_dot_fits(options):
    check_fit(*experts(**options), {"hopper_ragged_product_kernel", "hopper_ragged_sums_kernel"})


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"rows": 64}, {"shape": (64, 2048, 1023)}], ids=str)
def test_ragged_dot_that_takes_the_portable_kernels(options):
    assert "hopper_ragged_product_kernel" not in chosen(*experts(**options))


@pytest.mark.parametrize("name", PORTABLE_ATTENTION)
def test_attention_that_takes_the_portable_kernels(name):
    options, shapes = PORTABLE_ATTENTION[name]
    assert not chosen(functools.partial(jbs.attention, **options), tokens(**shapes))


@pytest.mark.parametrize(
    "options",
    [{"block": 32}, {"dtype": "float32"}, {"rows": 8}, {"size": 512, "rows": 512}, {"size": 8191}],
    ids=str,
)
def test_products_that_take_the_portable_kernels(options):
    assert WALK not in chosen(*product(**{"block": 128} | options))


@pytest.mark.parametrize("mask", [masks.window(1000), masks.lengths(kv=np.array([7])), blocks(128)], ids=range(3))
def test_short_lines_and_unused_tokens_are_summed_in_order(mask):
    assert chosen(functools.partial(jbs.attention, mask=mask, reproducible=False), tokens()) == {FORWARD, QUERIES, KEYS}


def test_keys_that_heads_or_batch_entries_share_are_summed_in_order():
    attend = functools.partial(jbs.attention, is_causal=True, reproducible=False)
    assert chosen(attend, tokens(heads=(32, 16), batch=2)) == {FORWARD, QUERIES, KEYS}
    assert chosen(attend, [tokens(batch=2)[0], *tokens()[1:]]) == {FORWARD, QUERIES, KEYS}
    assert chosen(attend, tokens(batch=2)) == {FORWARD, FUSED}


@pytest.mark.parametrize("where", [{"device": AMPERE}, {"backend": "portable"}], ids=["ampere", "forced"])
def test_other_gpus_and_the_portable_backend(where):
    for work in ((jbs.attention, tokens()), product(128)):
        assert chosen(*work)
        assert not chosen(*work, **where)


def test_jax_triton_still_needs_the_correction_and_other_kernels_do_not_get_it():
    """If this fails, jax-triton has changed: see `jbs.backends.gpu.compiler`."""
    import jax_triton
    from jax_triton import triton_lib
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    from jbs.backends.hopper import compiler

    compiler.install()
    wrapped = inspect.unwrap(triton_lib.TritonFunction._compile_kernel)
    assert list(inspect.signature(wrapped).parameters) == ["self", "spec", "gpu_target", "backend", "backend_options"]

    @gluon.jit
    def write(out_ptr):
        gl.store(out_ptr, 1)

    @gluon.jit
    def foreign(out_ptr):
        gl.warp_specialize([(write, (out_ptr,)), (write, (out_ptr + 1,))], [4])

    out = jax.ShapeDtypeStruct((2,), jnp.int32)
    with without_a_plugin() as kernels:
        lower_for_cuda(lambda: jax_triton.triton_call(kernel=foreign, out_type=out, grid=1, compute_capability=90))
    assert [(kernel.warps, kernel.required_warps) for kernel in kernels] == [(4, 8)]
