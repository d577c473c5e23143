"""`NativeSparseAttention` against the same layer written densely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jbs
from tests.attention.reference import dense_attention
from tests.selected import reference
from tests.selected.checks import normal
from tests.support.meshes import check_sharded, mesh_of
from tests.support.reference import assert_close

pytestmark = pytest.mark.usefixtures("default_promotion")

SIZES = {"block": 16, "num_blocks": 3, "window": 9, "stride": 4, "span": 8, "first": 1, "local": 1}
LENGTH = 90
# The first document's id comes back, the second is shorter than a span, and there is padding between and after them.
IDS = np.repeat([0, 1, -1, 2, 0, -1], [22, 5, 3, 40, 14, 6]).astype(np.int32)


def layer_of(rng, **changes):
    """The summaries start as means, which would hide a wrong order of the keys in a span."""
    layer = jbs.nn.NativeSparseAttention(12, 8, 2, 16, **SIZES | changes, rngs=nnx.Rngs(0))
    for kernel in (layer.compress_key, layer.compress_value):
        kernel[...] = normal(rng, *kernel.shape) / np.sqrt(8 * layer.span, dtype=np.float32)
    return layer


def dense_layer(layer, x, positions, indices=None):
    """One document's output. Without `indices`, it returns those that the tokens select."""
    i, j = np.ogrid[: len(x), : len(x)]
    past = j <= i
    spans = np.arange(0, len(x) - layer.span + 1, layer.stride)[:, None] + np.arange(layer.span)

    def project(linear, is_rotated=False):
        tokens = jnp.einsum("tf,fnh->tnh", x, linear.kernel[...])
        if layer.rope is None or not is_rotated:
            return tokens
        return layer.rope(tokens.swapaxes(0, 1), positions).swapaxes(0, 1)

    q, gates = project(layer.query, True), jax.nn.sigmoid(project(layer.gate))
    keys, values = [project(linear, True) for linear in layer.keys], [project(linear) for linear in layer.values]
    k = jnp.einsum("cskh,shd->ckd", keys[0][spans], layer.compress_key[...])
    v = jnp.einsum("cskh,shd->ckd", values[0][spans], layer.compress_value[...])
    compressed, lse = dense_attention(q, k, v, past[:, spans].all(-1))
    if indices is None:
        pooling = {"block": layer.block, "stride": layer.stride, "span": layer.span}
        scores, is_eligible = reference.block_scores(q, k, past, lse=lse, scale=q.shape[-1] ** -0.5, **pooling)
        is_kept = reference.always_kept(i[:, 0], scores.shape[-1], layer.block, layer.first, layer.local)
        return reference.best(scores, is_eligible, is_kept, layer.num_blocks)
    is_listed = reference.listed(indices, layer.block, len(x)).swapaxes(0, 1).repeat(q.shape[1] // k.shape[1], 0)
    selected = dense_attention(q, keys[1], values[1], past & is_listed)[0]
    recent = dense_attention(q, keys[2], values[2], past & (i - j < layer.window))[0]
    mixed = (jnp.stack([compressed, selected, recent], -2) * gates[..., None]).sum(-2)
    return jnp.einsum("tnh,nhf->tf", mixed, layer.out.kernel[...])


def with_gradients(fn, layer, x, cotangent):
    """The output, and the gradients of the parameters and of the inputs."""
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)
    out, pullback = jax.vjp(lambda p, x: fn(nnx.merge(graph, p, rest, copy=True), x), parameters, x)
    return jax.tree.leaves((out, pullback(cotangent)))


@jax.jit
def step(layer, x, cotangent, **options):
    return with_gradients(lambda layer, x: layer(x, **options), layer, x, cotangent)


def by_document(layer, x, segment_ids=0, positions=None):
    """A function of the layer and `x` that computes each document alone, with the blocks that it selects now."""
    ids, documents = np.broadcast_to(segment_ids, x.shape[:-1]), []
    for row in np.ndindex(ids.shape[:-1]):
        for number in np.unique(ids[row][ids[row] >= 0]):
            tokens = (*row, np.flatnonzero(ids[row] == number))
            places = np.arange(len(tokens[-1])) if positions is None else positions[tokens]
            documents.append((tokens, places, dense_layer(layer, x[tokens], places)))

    def dense(layer, x):
        out = jnp.zeros_like(x)
        for tokens, places, indices in documents:
            out = out.at[tokens].set(dense_layer(layer, x[tokens], places, indices))
        return out

    return dense


def expected_step(layer, x, cotangent, **options):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        layer, x, cotangent = jax.tree.map(reference.wide, (layer, x, cotangent))
        dense = by_document(layer, x, **options)
        return jax.device_get(jax.jit(with_gradients, static_argnums=0)(dense, layer, x, cotangent))


def assert_all_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, np.asarray(theirs), tolerance, floor=0.1)


def check(layer, rng, shape=(2, LENGTH), **options):
    x, cotangent = normal(rng, 2, *shape, 12)
    assert_all_close(step(layer, x, cotangent, **options), expected_step(layer, x, cotangent, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"block": 4, "stride": 4, "span": 12, "num_blocks": 5, "first": 0, "local": 0, "window": 1}],
    ids=str,
)
def test_values_and_gradients(rng, changes):
    check(layer_of(rng, **changes), rng)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"rope": nnx.RoPE()},
        {"block": 4, "span": 8, "num_blocks": 5, "first": 2, "local": 2},
        {"block": 4, "span": 12, "num_blocks": 4, "first": 0, "local": 0},
        {"block": 4, "stride": 2, "span": 14, "num_blocks": 5, "first": 2, "local": 1},
        {"block": 4, "span": 24, "num_blocks": 2, "first": 1, "local": 0},
        {"block": 8, "num_blocks": 1, "first": 0, "local": 0},
    ],
    ids=[
        "rope",
        "two first blocks",
        "no first block",
        "a span over the first blocks",
        "a span over a document",
        "one block",
    ],
)
def test_a_packed_document_gives_what_it_does_alone(rng, changes):
    check(layer_of(rng, **changes), rng, segment_ids=np.stack([IDS, IDS[::-1]]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 16, 17], ids=["single tokens", "the longest short ones", "the most gaps"])
def test_rows_full_of_documents(rng, length):
    check(layer_of(rng, block=8), rng, (2, 5 * length), segment_ids=np.arange(5 * length)[::-1] // length)


@pytest.mark.slow
@pytest.mark.parametrize("has_positions", [False, True])
def test_rope(rng, has_positions):
    check(layer_of(rng, rope=nnx.RoPE()), rng, positions=rng.integers(200, size=(2, LENGTH)) if has_positions else None)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "segment_ids"), [(1, None), (7, [0, 0, 0, 1, 1, 1, -1])], ids=str)
def test_sequences_of_at_most_one_span(rng, length, segment_ids):
    check(layer_of(rng), rng, (1, length), **{"segment_ids": np.array(segment_ids)} if segment_ids else {})


def test_the_output_matches_without_a_batch_axis(rng):
    """The longer document has five blocks to choose from, and starts in the middle of a stride."""
    layer, x, ids = layer_of(rng), normal(rng, LENGTH, 12), np.repeat([1, 0, -1], [13, 75, 2]).astype(np.int32)
    actual = jax.jit(lambda x, ids: layer(x, segment_ids=ids))(x, ids)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        layer, x = jax.tree.map(reference.wide, (layer, x))
        expected = np.asarray(jax.jit(by_document(layer, x, ids))(layer, x))
    assert_all_close([actual], [expected])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 0, 12), (0, 20, 12)])
def test_empty_inputs(rng, shape):
    x = np.ones(shape, np.float32)
    out, *gradients = step(layer_of(rng), x, x, segment_ids=np.zeros(shape[:-1], np.int32))
    assert out.shape == shape
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
def test_padding_gives_zero_and_may_hold_nan(rng):
    layer, (x, cotangent), ids = layer_of(rng), normal(rng, 2, 2, LENGTH, 12), np.stack([IDS, IDS[::-1]])
    clean = step(layer, x, cotangent, segment_ids=ids)
    x[ids < 0] = np.nan
    actual = step(layer, x, cotangent, segment_ids=ids)
    assert_all_close(actual, clean, 0)
    assert not actual[0][ids < 0].any()
    assert not actual[-1][ids < 0].any()


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [5, np.nan])
def test_no_document_affects_another(rng, replacement):
    layer, (x, cotangent), ids = layer_of(rng), normal(rng, 2, 2, LENGTH, 12), np.stack([IDS, IDS[::-1]])
    clean = step(layer, x, cotangent, segment_ids=ids)
    x[ids == 0] = replacement
    actual = step(layer, x, cotangent, segment_ids=ids)
    assert_all_close(*([results[n][ids > 0] for n in (0, -1)] for results in (actual, clean)), 1e-5)


@pytest.mark.slow
def test_no_token_affects_an_earlier_one(rng):
    layer, (x, cotangent) = layer_of(rng), normal(rng, 2, 2, LENGTH, 12)
    clean = step(layer, x, cotangent)[0]
    for start in (71, 64):
        x[0, start:], x[1, start:] = 9, np.nan
        assert_close(step(layer, x, cotangent)[0][:, :start], np.asarray(clean[:, :start]), 1e-5)


@pytest.mark.slow
def test_bfloat16(rng):
    """Every block is selected, so rounding cannot change the choice."""
    layer, (x, cotangent) = (
        layer_of(rng, num_blocks=6, dtype=jnp.bfloat16),
        normal(rng, 2, 1, LENGTH, 12, dtype="bfloat16"),
    )
    actual = step(layer, x, cotangent)
    assert [x.dtype.name for x in (actual[0], actual[1], actual[-1])] == ["bfloat16", "float32", "bfloat16"]
    for ours, theirs in zip(actual, expected_step(layer, x, cotangent), strict=True):
        assert np.linalg.norm(reference.wide(ours) - theirs) < 0.03 * np.linalg.norm(theirs)


@pytest.mark.slow
def test_decoding_equals_the_whole_sequence(rng):
    """Each sequence is at a place of its own, and the rest of its cache holds NaN."""
    layer, q, gates = layer_of(rng), normal(rng, 2, LENGTH, 8, 16), normal(rng, 2, LENGTH, 8, 3)
    caches = normal(rng, 2, 3, 2, LENGTH, 2, 16)
    attend = jax.jit(lambda q, caches, gates, offsets: layer.attend(q, *map(list, caches), gates, q_offset=offsets))
    expected = np.asarray(attend(q, caches, gates, np.zeros(2, np.int32)))
    for offsets in np.array([[0, 87], [6, 63], [7, 64], [70, 15]], np.int32):
        rows = np.arange(2)[:, None], offsets[:, None] + np.arange(2)
        is_written = np.arange(LENGTH) < offsets[:, None] + 2
        written = np.where(is_written[..., None, None], caches, np.nan)
        assert_close(attend(q[rows], written, gates[rows], offsets), expected[rows], 1e-4)


@pytest.mark.slow
def test_the_summaries_start_as_means():
    layer = jbs.nn.NativeSparseAttention(12, 8, 2, 16, **SIZES, rngs=nnx.Rngs(0))
    for kernel in (layer.compress_key, layer.compress_value):
        np.testing.assert_array_equal(kernel[...], np.broadcast_to(np.eye(16) / 8, (8, 16, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_batch_stays_sharded(rng, kind):
    def apply(layer, x, ids):
        return layer(x, segment_ids=ids)

    args = layer_of(rng), normal(rng, 4, LENGTH, 12), np.stack([np.roll(IDS, 7 * n) for n in range(4)])
    check_sharded(mesh_of(kind), apply, args, (jax.P(), jax.P("data"), jax.P("data")), jax.P("data"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_heads_of_packed_documents_stay_sharded(rng, kind):
    layer, spec = layer_of(rng), jax.P("data", None, "model")

    def attend(layer, q, k, gates, ids):
        return layer.attend(q, [k] * 3, [k] * 3, gates, segment_ids=ids)

    arrays = (normal(rng, 4, LENGTH, *shape) for shape in [(8, 16), (2, 16), (8, 3)])
    check_sharded(mesh_of(kind), attend, (layer, *arrays, IDS), (jax.P(), spec, spec, spec, jax.P()), spec)


@pytest.mark.once
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_heads": 3}, "num_kv_heads, 3, must divide num_heads, 8"),
        ({"window": 0}, "window must be at least 1"),
        ({"num_blocks": 0}, "num_blocks must be at least 1"),
        ({"first": 2, "local": 2}, "first and local"),
        ({"block": 24}, "block must be a power of two"),
        ({"span": 6}, "stride must divide"),
    ],
)
def test_bad_sizes(changes, message):
    sizes = {"features": 12, "num_heads": 8, "num_kv_heads": 2, "head_dim": 16}
    with pytest.raises(ValueError, match=message):
        jbs.nn.NativeSparseAttention(**sizes | SIZES | changes, rngs=nnx.Rngs(0))


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"inputs": np.ones((5, 13), np.float32)}, ValueError, "inputs"),
        ({"segment_ids": np.zeros(4, np.int32)}, ValueError, r"segment_ids must be \[..., tokens\]"),
        ({"segment_ids": np.zeros(5)}, TypeError, "segment_ids must be integers"),
        ({"positions": np.arange(5)}, ValueError, "positions are for rotary embeddings"),
    ],
)
def test_bad_arguments(rng, changes, error, message):
    with pytest.raises(error, match=message):
        layer_of(rng)(**{"inputs": np.ones((5, 12), np.float32)} | changes)


@pytest.mark.once
@pytest.mark.slow
def test_packed_documents_take_no_offset(rng):
    q, k, gates = (normal(rng, LENGTH, *shape) for shape in [(8, 16), (2, 16), (8, 3)])
    with pytest.raises(ValueError, match="with no q_offset"):
        layer_of(rng).attend(q, [k] * 3, [k] * 3, gates, segment_ids=IDS, q_offset=1)
