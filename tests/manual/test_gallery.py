"""Checks the functions of docs/gallery.md against dense references, each written from its method's definition."""

import ast
import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

import jbs
from tests.support.paths import ROOT
from tests.support.reference import Input, assert_close, check

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("default_promotion")]

BATCH, HEADS, HEAD_DIM = 2, 2, 16


@pytest.fixture(scope="module")
def gallery():
    """The page's imports and functions. `test_docs.py` runs the examples between them."""
    page = ROOT / "docs" / "gallery.md"
    tree = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    names = {}
    exec(compile(tree, page.name, "exec"), names)
    return types.SimpleNamespace(**names)


def qkv(rng, tokens):
    return [Input.random(rng, (BATCH, tokens, HEADS, HEAD_DIM)) for _ in range(3)]


def dense(q, k, v, visible=True, bias=0.0, scale=HEAD_DIM**-0.5):
    scores = scale * jnp.einsum("binh,bjnh->bnij", q, k) + bias
    return jnp.einsum("bnij,bjnh->binh", jax.nn.softmax(jnp.where(visible, scores, -1e30)) * visible, v)


def check_mask(rng, mask, visible):
    check(lambda *x: jbs.attention(*x, mask), lambda *x: dense(*x, visible), *qkv(rng, len(visible)))


def t5_bucket(offset):
    """From 8 on, 8 + floor(8 log(distance / 8) / log(128 / 8)), up to 15. Integers keep the floor exact."""
    distance = abs(offset)
    bucket = distance if distance < 8 else 8 + max(n for n in range(8) if distance**8 >= 8**8 * (128 // 8) ** n)
    return bucket + 16 * (offset > 0)


def test_t5(gallery, rng):
    buckets = np.array([[t5_bucket(j - i) for j in range(140)] for i in range(140)])

    def reference(q, k, v, table):
        return dense(q, k, v, bias=table[:, buckets], scale=1)

    check(gallery.t5_attention, reference, *qkv(rng, 140), Input.random(rng, (HEADS, 32)), tolerance=1e-4)


@pytest.mark.thorough
def test_forgetting(gallery, rng):
    i, j, token = np.ogrid[:40, :40, :40]

    def reference(q, k, v, logits):
        gates = jax.nn.sigmoid(logits).mT[:, :, None, None]
        kept = jnp.where((j < token) & (token <= i), gates, 1).prod(-1)
        return dense(q, k, v, np.tri(40, dtype=bool), jnp.log(kept))

    logits = Input(rng.normal(2, 1, (BATCH, 40, HEADS)).astype(np.float32))
    check(gallery.forgetting_attention, reference, *qkv(rng, 40), logits)


def test_graphormer(gallery, rng):
    nodes = np.array([40, 25])
    real = np.arange(40) < nodes[:, None]
    pairs = real[:, :, None] & real[:, None]
    paths = np.stack([shortest_path(edges, directed=False) for edges in pairs & (rng.random(pairs.shape) < 0.03)])
    assert np.isinf(paths[pairs]).any()
    kinds = np.array([*range(int(paths[np.isfinite(paths)].max()) + 1), np.inf])
    distances = jnp.asarray(np.where(np.isinf(paths), -1, paths).astype(np.int32))

    def reference(q, k, v, table):
        return dense(q, k, v, pairs[:, None], jnp.einsum("nd,bijd->bnij", table, paths[..., None] == kinds))

    inputs = *qkv(rng, 40), Input.random(rng, (HEADS, len(kinds)))
    check(lambda *x: gallery.graphormer_attention(*x, distances, nodes), reference, *inputs)


def nearest(grid, window):
    """Each point sees those that are, along every axis, among the `width` nearest to it."""
    visible = np.zeros((*grid, *grid), bool)
    for point in np.ndindex(grid):
        sides = zip(point, grid, window, strict=True)
        visible[point][np.ix_(*(np.argsort(abs(np.arange(size) - x))[:width] for x, size, width in sides))] = True
    return visible


@pytest.mark.thorough
@pytest.mark.quick(grid=(4, 5, 6))
@pytest.mark.parametrize(("grid", "window"), [((9, 14), (5, 7)), ((4, 5, 6), (3, 3, 5))])
def test_neighbourhood(gallery, rng, grid, window):
    check_mask(rng, gallery.neighbourhood(grid, window), nearest(grid, window).reshape(np.prod(grid), -1))


@pytest.mark.thorough
def test_sliding_tiles(gallery, rng):
    grid, tile, window = (4, 8, 16), (2, 2, 4), (1, 3, 3)
    tile_of = np.indices(grid).reshape(3, -1) // np.array(tile)[:, None]
    visible = nearest((2, 4, 4), window)[*tile_of[:, :, None], *tile_of[:, None]]
    order, layout = gallery.sliding_tiles(grid, tile, window)

    def attend(*arrays):
        return jbs.attention(*(x[:, order] for x in arrays), layout)[:, np.argsort(order)]

    check(attend, lambda *x: dense(*x, visible), *qkv(rng, len(visible)))


@pytest.mark.thorough
def test_block_diffusion(gallery, rng):
    block = np.arange(36) // 6
    diagonal, earlier = block[:, None] == block, block[:, None] > block
    visible = np.block([[diagonal, earlier], [np.zeros_like(diagonal), diagonal | earlier]])
    check_mask(rng, gallery.block_diffusion(36, 6), visible)


def after_a_prefix(q, k, v, prefix, branches, slopes=(0, 0)):
    """Ordinary causal attention with ALiBi, on the prefix followed by each branch in turn."""
    out = jnp.zeros_like(q)
    for branch in branches:
        rows = np.array([*range(prefix), *branch])
        distance = np.subtract.outer(np.arange(len(rows)), np.arange(len(rows)))
        bias = -np.multiply.outer(slopes, distance)
        out = out.at[:, rows].set(dense(q[:, rows], k[:, rows], v[:, rows], distance >= 0, bias))
    return out


SIZES, COMPLETIONS = [20, 30, 1, 19], [range(*ends) for ends in itertools.pairwise([20, 50, 51, 70])]


@pytest.mark.thorough
def test_shared_prompt(gallery, rng):
    mask, positions = gallery.shared_prompt(SIZES)
    assert positions.tolist() == [*range(50), 20, *range(20, 39)]
    check(lambda *x: jbs.attention(*x, mask), lambda *x: after_a_prefix(*x, 20, COMPLETIONS), *qkv(rng, 70))


@pytest.mark.slow
def test_shared_prompt_with_alibi(gallery, rng):
    slopes = np.array([0.25, 0.0625], np.float32)
    check(
        lambda *x: gallery.shared_prompt_attention(*x, SIZES, alibi_slopes=slopes),
        lambda *x: after_a_prefix(*x, 20, COMPLETIONS, slopes),
        *qkv(rng, 70),
    )


@pytest.mark.thorough
@pytest.mark.quick(length=20)
@pytest.mark.parametrize("length", [0, 20])
def test_speculative_tree(gallery, rng, length):
    parents, branches = [-1, 0, 0, 1, 2, 2, -1], [[0, 1, 3], [0, 2, 4], [0, 2, 5], [6]]
    q, k, v = (x.values for x in qkv(rng, length + len(parents)))
    cache = np.full((2, BATCH, 32, HEADS, HEAD_DIM), np.nan, np.float32)
    cache[:, :, :length] = k[:, :length], v[:, :length]

    @jax.jit
    def attend(q, k, v, cache, length):
        return gallery.tree_attention(q, k, v, parents, *cache, length)

    out = attend(q[:, length:], k[:, length:], v[:, length:], cache, length)
    rows = [[length + node for node in branch] for branch in branches]
    with jax.enable_x64():
        expected = np.asarray(jax.jit(lambda *x: after_a_prefix(*x, length, rows))(*np.float64([q, k, v])))
    assert_close(out, expected[:, length:])


@pytest.mark.quick(slots=48)
@pytest.mark.parametrize("slots", [48, 64])
def test_ring_buffer(gallery, rng, slots):
    q, k, v = (x.values for x in qkv(rng, 150))
    unwritten = np.full((BATCH, slots, HEADS, HEAD_DIM), np.nan, np.float32)
    cache, outs = (unwritten, unwritten, np.full(slots, -1, np.int32)), []
    for t in range(150):
        cache, out = gallery.ring_step(cache, q[:, [t]], k[:, [t]], v[:, [t]], t)
        outs.append(out)
    with jax.enable_x64():
        visible = np.tri(150, dtype=bool) & ~np.tri(150, k=-48, dtype=bool)
        expected = np.asarray(jax.jit(dense)(*np.float64([q, k, v]), visible))
    assert_close(np.concatenate(outs, 1), expected)
