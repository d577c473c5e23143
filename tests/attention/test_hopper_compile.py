"""Which cases of attention take Hopper's kernels, and that those compile to something that fits. Needs no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.masks.reference import RandomMasks
from tests.support.compiling import check_fit, chosen
from tests.support.reference import Pattern

pytestmark = pytest.mark.compile


FORWARD, QUERIES, KEYS, FUSED = (
    f"hopper_{name}_kernel" for name in ("attention", "attention_dq", "attention_dkv", "attention_dqkv")
)


def loops_over_tiles(code):
    branches = re.finditer(r"BRA `\((\.L_x_\d+)\)", code)
    bodies = [code[code.index(f"{branch[1]}:") : branch.start()] for branch in branches]
    loops = [body for body in bodies if "HGMMA" in body and not re.search("STG|EXIT", body)]
    assert loops
    return loops


def operand_registers(loop, modifier=""):
    """Those of the resident tokens or, with ".tnspB", of the weights."""
    firsts = re.findall(rf"HGMMA\S* R\d+, R(\d+), gdesc\[UR\d+\]{modifier},", loop)
    return {int(first) + offset for first in firsts for offset in range(4)}


def check_attention_fits(*args, holds_queries=True):
    """The weights may never share registers with held tokens, and no instruction may write to the held queries."""
    for kernel in check_fit(*args):
        for loop in loops_over_tiles(kernel.assemble(disassembles=True)[1]):
            held, weights = operand_registers(loop), operand_registers(loop, ".tnspB")
            assert weights
            assert not held & weights
            if kernel.name == FORWARD and holds_queries:
                assert held
                assert not held & set(map(int, re.findall(r"\*/\s+(?:@\S+ )?[A-Z][\w.]* R(\d+),", loop)))


def tokens(length=4096, sizes=(128, 128), heads=(16, 16), dtype="bfloat16", batch=1):
    shapes = zip((heads[0], heads[1], heads[1]), (sizes[0], *sizes), strict=True)
    return [jax.ShapeDtypeStruct((batch, length, *shape), dtype) for shape in shapes]


def blocks(block, length=4096, **options):
    return Pattern.random(np.random.default_rng(0), (length, length), block, 0.1, **options).layout


def documents(length):
    return RandomMasks(np.random.default_rng(0), (length, length))(("causal", "&", "documents"))[0]


# Masks with ids or several bounds spill a few values.
ATTENTION = {
    "causal": (masks.causal, {}, {FORWARD, FUSED}, 0),
    "window, heads of 80": (lambda: masks.window(2000), {"sizes": (80, 80), "heads": (32, 16)}, {FORWARD, FUSED}, 256),
    "short": (lambda: None, {"length": 197, "batch": 64, "sizes": (64, 64)}, {FORWARD, QUERIES, KEYS}, 256),
    "documents": (lambda: documents(4001), {"length": 4001}, {FORWARD, FUSED}, 256),
    "documents, heads of 64": (lambda: documents(4001), {"length": 4001, "sizes": (64, 64)}, {FORWARD, FUSED}, 256),
    "documents, narrow window": (lambda: documents(4096) & masks.window(500), {}, {FORWARD, QUERIES, KEYS}, 256),
    "partial tiles, grouped": (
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


@pytest.mark.quick(name="causal")
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_fits(name):
    mask, shapes, expected, spills = ATTENTION[name]
    check_attention_fits(functools.partial(jbs.attention, mask=mask()), tokens(**shapes), expected, spills)


def by_distance(score, b, h, i, j):
    return score + jnp.ones((16, 256))[h, jnp.clip(i - j, 0, 255)]


ROWS = np.arange(4096, dtype=np.int32)
FUNCTIONS = {
    "soft cap": (lambda: {"softcap": 30.0, "is_causal": True}, {}),
    "ALiBi and a negative scale": (lambda: {"alibi_slopes": np.ones(16, "f"), "scale": -1.0}, {"sizes": (64, 64)}),
    "a table by distance": (lambda: {"score_mod": by_distance, "is_causal": True}, {}),
    "bias": (lambda: {"bias": jnp.ones((4096, 4096), "bfloat16")}, {}),
    "float32 bias": (lambda: {"bias": jnp.ones((4096, 4096))}, {"sizes": (64, 64)}),
    "dropout": (lambda: {"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32), "is_causal": True}, {}),
    "mask function": (lambda: {"mask": masks.from_mod(lambda b, h, i, j: abs(i % 64 - j % 64) <= 6)}, {}),
    "boolean arrays": (lambda: {"mask": masks.tokens(kv=ROWS < 999) & masks.from_fn(lambda i, j: i > j)}, {}),
    "positions": (lambda: {"mask": masks.window(100), "q_positions": ROWS, "kv_positions": ROWS}, {}),
    "ranges": (lambda: {"mask": masks.ranges(0, ROWS // 2) | masks.ranges(ROWS - 9, ROWS)}, {}),
}
LOAD_MUCH = ("a table by distance", "bias", "dropout", "boolean arrays", "ranges")


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_fit(name):
    options, shapes = FUNCTIONS[name]
    check_attention_fits(
        functools.partial(jbs.attention, **options()),
        tokens(**shapes),
        {FORWARD, QUERIES, KEYS},
        256,
        holds_queries=name not in LOAD_MUCH,
    )


@pytest.mark.quick(sizes=(192, 128), name="causal")
@pytest.mark.parametrize("name", ["causal", *FUNCTIONS])
@pytest.mark.parametrize("sizes", [(192, 128), (256, 256)], ids=str)
def test_wide_heads_fit(sizes, name):
    options = FUNCTIONS[name][0]() if name in FUNCTIONS else {"is_causal": True}
    attend = functools.partial(jbs.attention, **options)
    holds_queries = sizes[1] == 128 or name not in (*LOAD_MUCH, "float32 bias")
    check_attention_fits(attend, tokens(sizes=sizes), {FORWARD, QUERIES, KEYS}, 256, holds_queries=holds_queries)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [(512, 512), (512, 64), (160, 136), (64, 256), (248, 72), (320, 64), (40, 400)], ids=str
)
def test_other_wide_heads_fit(sizes):
    check_attention_fits(
        functools.partial(jbs.attention, is_causal=True), tokens(sizes=sizes), {FORWARD, QUERIES, KEYS}, 256
    )


PORTABLE_ATTENTION = {
    "float32": ({}, {"dtype": "float32"}),
    "heads of 32": ({}, {"sizes": (32, 32)}),
    "heads that TMA cannot address": ({}, {"sizes": (100, 100)}),
    "short": ({}, {"length": 127, "batch": 64}),
    "too few tile rows": ({}, {"heads": (2, 2)}),
    "sparse bias": ({"bias": jbs.BlockSparse(np.ones((blocks(128).capacity, 128, 128), "f"), blocks(128))}, {}),
    "a score function on blocks of 64": ({"softcap": 30.0, "mask": blocks(64)}, {}),
    "small blocks": ({"mask": blocks(32)}, {}),
}


@pytest.mark.parametrize("name", PORTABLE_ATTENTION)
def test_attention_that_takes_the_portable_kernels(name):
    options, shapes = PORTABLE_ATTENTION[name]
    assert not chosen(functools.partial(jbs.attention, **options), tokens(**shapes))


PAIR, ONE = {FORWARD, QUERIES, KEYS}, {FORWARD, FUSED}
BACKWARD_KERNELS = {
    "a narrow window": ({"mask": masks.window(1000)}, PAIR, PAIR),
    "a soft cap": ({"softcap": 30.0}, PAIR, PAIR),
    "lengths": ({"mask": masks.lengths(kv=np.array([7]))}, ONE, ONE),
    "a traced offset": ({"is_causal": True, "q_offset": np.array([0])}, ONE, ONE),
    "flagged keys": ({"mask": masks.tokens(kv=ROWS % 3 > 0)}, ONE, ONE),
    "flagged queries": ({"mask": masks.tokens(q=ROWS % 3 > 0)}, PAIR, ONE),
    "two alternatives": ({"mask": masks.causal() | masks.prefix(np.arange(1))}, PAIR, ONE),
    "a layout": ({"mask": blocks(128)}, PAIR, ONE),
    "a function": ({"mask": masks.from_mod(lambda b, h, i, j: i < j)}, PAIR, ONE),
}


@pytest.mark.parametrize("name", BACKWARD_KERNELS)
def test_which_masks_take_the_fused_backward_kernel(name):
    options, *expected = BACKWARD_KERNELS[name]
    attends = [functools.partial(jbs.attention, **options, reproducible=x) for x in (True, False)]
    assert [chosen(attend, tokens()) for attend in attends] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask function", "boolean arrays", "positions", "ranges"])
def test_the_fused_kernel_fits_with_any_mask(name):
    options = {"mask": masks.window(2000)} if name == "positions" else {}
    attend = functools.partial(jbs.attention, **FUNCTIONS[name][0]() | options, reproducible=False)
    check_attention_fits(attend, tokens(), ONE, 256, holds_queries=name not in LOAD_MUCH)


@pytest.mark.parametrize("where", [{"gpu": "A100"}, {"backend": "portable"}], ids=["ampere", "forced"])
def test_other_gpus_and_the_portable_backend(where):
    assert chosen(jbs.attention, tokens())
    assert not chosen(jbs.attention, tokens(), **where)
