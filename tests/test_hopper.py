"""Hopper's kernels against float64 and the portable kernels. Every test checks that they are the ones that ran."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_twin import check_rounded, dense_attention, tokens
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_twins import with_params
from mask_twins import Twins, name_of
from reference import TOLERANCE, Input, Pattern, assert_close, check
from test_attention_safety import check_isolated, check_large_scores, check_with_nan
from test_matmul import check_product
from test_ragged import check_ragged
from test_safety import check_garbage

import jbs
from jbs import masks
from jbs.backends import device

pytestmark = pytest.mark.gpu

ATTENTION = {"attention", "query_gradient", "key_gradient"}
FUSED = {"attention", "fused_gradient"}


@pytest.fixture(autouse=True)
def small_hopper(monkeypatch):
    """A GPU so small that little problems fill it, and that each of its programs gets several jobs."""
    if not device.attached().is_hopper or jbs.current_backend() != "triton":
        pytest.skip("needs the triton backend on a Hopper GPU")
    monkeypatch.setattr("jbs.backends.hopper.attention_tiling.FUSED_LENGTH", 256)
    with device.assume(device.Device(90, multiprocessors=2)):
        yield


def fast_kernels(fn, *args):
    return {name[7:-7] for name in jbs.kernels_used(fn, *args) if name.startswith("hopper_")}


def requiring(expected):
    """A `jit` that requires those of Hopper's kernels."""

    def transform(fn):
        jitted = jax.jit(fn)

        def run(*args):
            assert fast_kernels(jitted, *args) == expected
            return jitted(*args)

        return run

    return transform


def on(expected, looseness=2):
    """`requiring`, and results that are close to the portable kernels'."""

    def transform(fn):
        def run(*args):
            results = requiring(expected)(fn)(*args)
            with jbs.use_backend("portable"):
                others = requiring(set())(fn)(*args)
            for ours, theirs in zip(*map(jax.tree.leaves, (results, others)), strict=True):
                tolerance = looseness * TOLERANCE.get(ours.dtype.name, 0)
                assert_close(ours, np.asarray(theirs, np.float64), max(tolerance, 1e-3), floor=0.25, neighbours=3)
            return results

        return run

    return transform


def check_fast(qkv, mask=None, visible=True, expected=ATTENTION, reproducible=True, looseness=2, **options):
    def ours(q, k, v):
        return jbs.attention(q, k, v, mask, reproducible=reproducible, **options)

    def twin(q, k, v):
        return dense_attention(q, k, v, visible, **options)[0]

    check_rounded(ours, twin, *qkv, looseness=looseness, transform=on(expected, looseness))


RECIPES = [
    "causal",
    "window",
    "open_window",
    "mixed_ids",
    "lengths",
    ("causal", "&", "documents"),
    ("causal", "|", "prefix"),
    (("window", "&", "documents"), "&", "lengths"),
]


@pytest.mark.parametrize("seed", range(2 * len(RECIPES)))
def test_attention_over_random_shapes_and_masks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(length) for length in rng.choice([256, 257, 320, 384, 500, 511, 777], 2))
    sizes = [(128, 128), (64, 64), (128, 64), (64, 128), (80, 40)][seed % 5]
    heads, offset = [(2, 2), (4, 2), (3, 1)][seed % 3], int(rng.choice([0, 0, 37, -150]))
    qkv = tokens(rng, shape, heads, sizes, (2,), ["bfloat16", "float16"][seed // len(RECIPES)])
    check_fast(qkv, *Twins(rng, shape, (2,), q_offset=offset)(RECIPES[seed % len(RECIPES)]), q_offset=offset)


@pytest.mark.parametrize(
    ("block", "size", "expected"),
    [
        (128, 128, ATTENTION),
        ((256, 128), 64, ATTENTION),
        (64, 64, {"attention", "query_gradient"}),
        ((128, 64), 128, {"attention"}),
    ],
    ids=["128", "256x128", "64", "128x64"],
)
def test_attention_under_a_layout_for_each_grouped_head(rng, dynamic, block, size, expected):
    shape = (700, 600) if dynamic else (768, 512)
    pattern = Pattern.random(rng, (4, *shape), block, 0.4, dynamic)
    causal = np.tri(*shape, dtype=bool) if dynamic else True
    qkv, mask = tokens(rng, shape, (4, 2), (size, size), dtype="bfloat16"), masks.blocks(pattern.layout)
    check_fast(qkv, mask & masks.causal() if dynamic else mask, pattern.entries & causal, expected)


@pytest.mark.parametrize("stored", [0, 1], ids=["empty", "one block"])
def test_attention_with_next_to_nothing_to_do(rng, dynamic, stored):
    pattern = Pattern(np.arange(9).reshape(3, 3) == 8 * stored - 1, (128, 128), (384, 384), 2 if dynamic else None)
    check_fast(tokens(rng, pattern.shape, (2, 2), (128, 128), dtype="bfloat16"), pattern.layout, pattern.entries)


def test_scores_that_keep_rising(rng):
    """The peak lags behind them, and the weights must not pass float16's range."""
    q, k, v = tokens(rng, (256, 2048), (2, 2), (64, 64), dtype="float16")
    q.values[..., 0], k.values[..., 0] = np.linspace(0, 8, 256)[:, None], np.linspace(-10, 10, 2048)[:, None]
    check_fast([q, k, v], scale=0.25, looseness=8)  # The first feature of `dq` is a small sum of large terms.


def test_sinks_and_the_log_sum_exp(rng):
    shape = (300, 400)
    mask, visible = Twins(rng, shape, (2,))(("causal", "&", "lengths"))

    def joined(out, lse):
        return out + lse[..., None].astype(out.dtype) / 4

    def ours(q, k, v, sinks):
        return joined(*jbs.attention(q, k, v, mask, sinks=sinks, return_lse=True))

    def twin(q, k, v, sinks):
        return joined(*dense_attention(q, k, v, visible, sinks=sinks))

    qkv = tokens(rng, shape, (4, 2), (64, 64), (2,), "float16")
    check_rounded(ours, twin, *qkv, Input.random(rng, (4,), dtype="float16"), transform=on(ATTENTION))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_nan_in_the_cotangent_of_a_query_that_sees_nothing(rng, has_sinks):
    options = {"sinks": np.zeros(2, "f")} if has_sinks else {}
    qkv = [x.operand for x in tokens(rng, (300, 300), (2, 2), (64, 64), dtype="bfloat16")]

    def gradients(g):
        return jax.vjp(lambda *qkv: jbs.attention(*qkv, masks.lengths(200), **options), *qkv)[1](g)

    g, step = jnp.ones_like(qkv[0]), jax.jit(gradients)
    assert fast_kernels(step, g) == ATTENTION
    for actual, expected in zip(step(g.at[200:].set(jnp.nan)), step(g), strict=True):
        assert_close(actual, np.asarray(expected, np.float64))


@pytest.mark.parametrize("recipe", ["lengths", ("causal", "&", "documents"), "causal"], ids=name_of)
@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_unused_tokens(rng, recipe, size):
    shape = (300, 600)
    mask, visible = Twins(rng, shape, (2,))(recipe)
    qkv = tokens(rng, shape, (4, 2), (size, size), (2,), "bfloat16")
    check_with_nan(qkv, mask, np.broadcast_to(visible, (2, 1, *shape)), transform=on(ATTENTION))


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
@pytest.mark.parametrize("kind", ["documents", "causal", "fused"])
def test_nan_in_one_token_reaches_only_what_it_touches(rng, spoiled, kind):
    ids = np.arange(384) // 75
    mask, visible = (
        (masks.segments(ids), ids[:, None] == ids) if kind == "documents" else (masks.causal(), np.tri(384) > 0)
    )
    transform = requiring(FUSED if kind == "fused" else ATTENTION)
    check_isolated(rng, mask, visible, (384, 2, 128), spoiled, "bfloat16", 160, transform, reproducible=kind != "fused")


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("size", [64, 20_480])
@pytest.mark.parametrize(("dtype", "reproducible"), [("float16", True), ("bfloat16", False)])
def test_scores_up_to_1e8(rng, size, dtype, reproducible):
    transform = requiring(ATTENTION if reproducible else FUSED)
    check_large_scores(rng, (256, 2, 128), size, dtype, transform=transform, reproducible=reproducible)


@pytest.mark.parametrize(
    ("shape", "heads", "size", "is_causal"),
    [((640, 640), (2, 2), 128, True), ((384, 384), (3, 3), 96, True), ((300, 256), (2, 2), 128, False)],
    ids=str,
)
def test_the_fused_backward_pass(rng, shape, heads, size, is_causal):
    qkv, visible = (
        tokens(rng, shape, heads, (size, size), (2,), "bfloat16"),
        np.tri(*shape, dtype=bool) | (not is_causal),
    )
    check_fast(qkv, masks.causal() if is_causal else None, visible, FUSED, False)


@pytest.mark.parametrize(
    ("shared", "reproducible", "expected"),
    [(0, True, ATTENTION - {"query_gradient"}), (1, True, ATTENTION), (0, False, FUSED)],
    ids=["q", "k", "q, fused"],
)
def test_tokens_that_the_batch_shares(rng, shared, reproducible, expected):
    qkv = tokens(rng, (256, 256), (2, 2), (128, 128), (3,), "bfloat16")
    qkv[shared] = Input(qkv[shared].values[0])
    check_fast(qkv, expected=expected, reproducible=reproducible)


def test_attention_under_transformations(rng):
    """A mapped cotangent, a scan that recomputes, and `shard_map`."""
    q, k, v = (x.operand for x in tokens(rng, (256, 256), (2, 2), (64, 64), dtype="float16"))
    ids = np.arange(256, dtype=np.int32) // np.array([[50], [300], [99]], np.int32)
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))

    def layers(q, k, v):
        layer = jax.checkpoint(lambda x, ids: (x + jbs.attention(x, k, v, masks.segments(ids)), None))
        return jax.lax.scan(layer, q, ids)[0]

    def step(q, k, v):
        sharded = jax.shard_map(layers, mesh=mesh, in_specs=jax.P(None, "x"), out_specs=jax.P(None, "x"))
        return jax.vmap(jax.vjp(sharded, q, k, v)[1])(jnp.stack([k, v]))

    on(ATTENTION)(step)(q, k, v)


@pytest.mark.parametrize("seed", range(18))
def test_products_over_random_shapes_and_layouts(seed):
    rng, mix = np.random.default_rng(seed), ["sdd", "dsd", "dds"][seed % 3]
    blocks = (64,) * 3 if seed < 6 else (128,) * 3 if seed < 12 else tuple(map(int, rng.choice([64, 128, 256], 3)))
    sizes = [1024] * 3
    sizes[{"sdd": 2, "dsd": 0, "dds": 1}[mix]] = int(rng.choice([504, 1000, 1024]))  # the side of no sparse matrix
    options = {"transposed": tuple(rng.random(2) < 0.5), "density": 0.6, "dynamic": seed // 3 % 2 == 1}
    dtype = ["bfloat16", "float16"][seed % 2]
    check_product(rng, mix, sizes, blocks, dtype=dtype, transform=on({"walk", "sample"}), **options)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("batches", [((), (3,), ()), ((2, 1), (2,), ())], ids=str)
def test_products_that_broadcast_and_sum_over_batches(rng, block, batches):
    options = {"batches": batches, "dtype": "bfloat16", "transform": on({"walk", "sample"})}
    check_product(rng, "sdd", (1024, 1024, 512), (block,) * 3, **options)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("density", [0, 0.03], ids=["empty", "nearly empty"])
def test_products_with_empty_rows_and_a_ragged_last_one(rng, block, density):
    options = {"density": density, "dynamic": True, "dtype": "bfloat16", "transform": on({"walk"})}
    check_product(rng, "sdd", (1000, 1024, 1024), (block,) * 3, **options)


@pytest.mark.parametrize(("block", "width"), [(64, 4096), (64, 4344), (128, 4344), (128, 3840)])
def test_short_jobs_on_the_whole_gpu_are_exact(rng, dynamic, block, width):
    """More strips than are matched at once, and an odd number. 4,344 leaves a pair half empty, and 3,840 has none."""
    pattern = Pattern.random(rng, (131 * 64, 1024), block, 0.15, dynamic)
    a, b = (rng.integers(-2, 3, shape).astype("f") for shape in (pattern.entries.shape, (1024, width)))
    args = jbs.to_sparse(jnp.asarray(a, jnp.float16), pattern.layout), b.astype(np.float16)
    with device.assume(device.attached()):
        assert fast_kernels(jbs.matmul, *args) == {"walk"}
        np.testing.assert_array_equal(np.asarray(jax.jit(jbs.matmul)(*args), "f"), (a * pattern.entries) @ b)


@pytest.mark.parametrize(("block", "dtype"), [(64, "float16"), (128, "bfloat16"), ((64, 256), "bfloat16")], ids=str)
@pytest.mark.parametrize("density", [0.03, 0.6], ids=["empty columns", "dense"])
def test_a_layers_bias_is_added_in_the_kernel(rng, block, dtype, density):
    pattern = Pattern.random(rng, (1024, 1000), block, density)
    layer = jbs.nn.SparseLinear(1024, 1000, pattern.layout, rngs=nnx.Rngs(0))
    x, w, bias = (
        Input.random(rng, *args, dtype) for args in (((2, 504, 1024), None), ((1024, 1000), pattern), ((1000,), None))
    )
    check(
        lambda x, w, bias: with_params(layer, kernel=w.blocks, bias=8 * bias)(x),
        lambda x, w, bias: x @ w + 8 * bias,
        *(x, w, bias),
        transform=on({"walk"}),
    )


def test_a_bias_hides_no_overflow():
    layer = jbs.nn.SparseLinear(1024, 1024, jbs.layouts.banded((1024, 1024), 128, 0, 0), dtype="f2", rngs=nnx.Rngs(0))
    nnx.jit(lambda layer, cells: layer.relayout(jbs.Layout.from_mask(cells, 128, capacity=8)))(layer, np.tri(8) > 0)
    x = jnp.ones((1024, 1024))
    assert fast_kernels(lambda x: layer(x), x) == {"walk"}
    assert jnp.isnan(layer(x)).all()


def test_short_sums_into_groups_of_an_odd_number_of_blocks(rng):
    """Jobs follow each other so fast that one's result is still leaving shared memory when the next is ready."""
    pattern = Pattern.random(rng, (4096, 4096), (128, 64), 0.1, dynamic=True)
    a, b = (rng.integers(-2, 3, (4096, 8)).astype("f") for _ in range(2))
    step = jax.jit(lambda a, b, layout: jbs.matmul(a, b, transpose_b=True, out_layout=layout).blocks)
    args = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), pattern.layout
    assert fast_kernels(step, *args) == {"sample"}
    np.testing.assert_array_equal(np.asarray(step(*args), "f"), pattern.pack(a @ b.T, pattern.capacity, 0))


def attend_with(layout):
    qkv = jax.random.normal(jax.random.key(0), (3, 2, 512, 2, 64), jnp.bfloat16)
    results, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, layout, is_causal=True, return_lse=True), *qkv)
    return *results, *pullback(jax.tree.map(jnp.ones_like, results))


def multiply_with(layout):
    def product(blocks, dense):
        return jbs.BlockSparse(blocks, layout) @ dense

    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)
    result, pullback = jax.vjp(product, ones((2, 1, layout.capacity, *layout.block)), ones((2, 1, 512, 1024)))
    return result, *pullback(result)


STEPS = [
    (attend_with, 128, ATTENTION),
    (attend_with, 64, {"attention", "query_gradient"}),
    (multiply_with, 128, {"walk", "sample"}),
    (multiply_with, 64, {"walk", "sample"}),
]


@pytest.mark.parametrize(("step", "block", "expected"), STEPS, ids=[f"{x[0].__name__} {x[1]}" for x in STEPS])
def test_overflow_and_tables_of_garbage_harm_no_other_matrix(rng, step, block, expected):
    side, step = 512 // block, jax.jit(step)
    cells = np.stack([np.ones((1, side, side), bool), np.tri(side, dtype=bool)[None]])
    layout = jax.jit(lambda cells: jbs.Layout.from_mask(cells, block, capacity=side * side - 1))(cells)
    assert fast_kernels(step, layout) == expected
    for array in step(layout):
        assert jnp.isnan(array[0]).all()
        assert jnp.isfinite(array[1]).all()
    check_garbage(rng, step, layout)


@pytest.mark.parametrize("work", ["attention", "products"])
def test_200_runs_on_the_whole_gpu_give_the_same_bits(rng, work):
    if work == "attention":
        ids = jnp.asarray(rng.random(8000) < 1 / 700).cumsum(dtype=jnp.int32)
        fn, shapes = lambda *qkv: jbs.attention(*qkv, masks.segments(ids), is_causal=True), [(8000, 8, 128)] * 3
    else:
        narrow, wide = (Pattern.random(rng, (4096, 4096), block, 0.3).layout for block in (64, 128))
        shapes = [(4, 4096, 2048), (4, narrow.capacity, 64, 64), (4, wide.capacity, 128, 128)]

        def fn(x, first, second):
            return jbs.BlockSparse(first, narrow) @ x + jbs.BlockSparse(second, wide) @ x

    @jax.jit
    def step(*args):
        result, pullback = jax.vjp(fn, *args)
        return [x.view(jnp.uint16) for x in (result, *pullback(result))]

    args = [jax.random.normal(jax.random.key(n), shape, jnp.bfloat16) for n, shape in enumerate(shapes)]
    with device.assume(device.attached()):
        assert fast_kernels(step, *args) == (ATTENTION if work == "attention" else {"walk", "sample"})
        first = step(*args)
        for _ in range(200):
            assert all(map(jnp.array_equal, step(*args), first))


def bounded_attention(qkv, left, right, queries, keys, offset):
    """Compiled once, since its bounds are traced."""
    mask = masks.window(left, right) & masks.lengths(queries, keys)
    out, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, mask, q_offset=offset), *qkv)
    return out, pullback(qkv[0])


@settings(max_examples=25)
@given(st.tuples(*[st.integers(0, 700)] * 4, st.integers(-700, 700)))
def test_any_window_and_lengths(bounds):
    qkv = jax.random.normal(jax.random.key(0), (3, 650, 2, 64), jnp.bfloat16)
    on(ATTENTION)(bounded_attention)(qkv, *bounds)


RAGGED = {
    "every kind of group": ([0, 1, 130, 0, 64, 65, 128, 17, 0, 700], (1200, 512, 512), ((), ())),
    "one group takes all": ([0, 0, 1300], (1300, 512, 1024), ((), ())),
    "no group takes any": ([0, 0], (700, 512, 512), ((), ())),
    "ragged edges, no pairs": ([3, 500, 77], (601, 712, 216), ((), ())),
    "shared weights": ([[5, 200], [0, 301], [130, 20]], (301, 456, 504), ((3,), ())),
    "shared rows": ([[5, 200], [0, 301]], (301, 512, 512), ((), (2,))),
    "shared sizes": ([5, 200], (301, 512, 512), ((2, 1), (3,))),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_dot(rng, name, dtype):
    check_ragged(rng, *RAGGED[name], dtype, transform=on({"ragged_product", "ragged_sums"}))


def test_ragged_dot_with_bad_sizes(rng):
    options = {"meant": [0, 300, 400, 0], "transform": on({"ragged_product", "ragged_sums"})}
    check_ragged(rng, [-7, 300, 2**31 - 1, 9], (700, 512, 512), dtype="bfloat16", **options)


def test_ragged_dot_keeps_nan_in_its_group():
    is_bad = (np.arange(600) >= 500) | (np.arange(600) // 100 == 1)
    x, w = (
        jnp.where(is_bad[:, None], jnp.nan, jnp.ones((600, 512), jnp.bfloat16)),
        jnp.ones((3, 512, 512), jnp.bfloat16),
    )

    def both(x, w):
        out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, [100, 100, 300]), x, w)
        return out, *pullback(x)

    out, dx, dw = map(np.float32, on({"ragged_product", "ragged_sums"})(both)(x, w))
    for rows in (out, dx):
        np.testing.assert_array_equal(rows.T, np.tile(np.repeat([512, np.nan, 512, 512, 512, 0], 100), (512, 1)))
    np.testing.assert_array_equal(dw, np.array([100, np.nan, 300])[:, None, None] * np.ones((512, 512)))
