"""`attention_fn` inside Flax's multi-head attention, against the same layer with Flax's own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jbs import masks
from jbs.nn import attention_fn
from tests.attention.checks import check_rounded, tokens
from tests.attention.reference import dense_attention
from tests.support.meshes import assert_same, with_gradients
from tests.support.reference import Input, assert_close

pytestmark = pytest.mark.usefixtures("default_promotion")

LENGTH = 20
X = np.random.default_rng(0).normal(size=(2, LENGTH, 16)).astype("f")
IDS = np.stack([np.arange(LENGTH) // 7, np.arange(LENGTH) // 11])
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
WINDOW, SAME_DOCUMENT = (DISTANCE >= 0) & (DISTANCE <= 4), IDS[:, None, :, None] == IDS[:, None, None, :]


def in_nnx(decode=False, **options):
    layer = nnx.MultiHeadAttention(2, 16, decode=decode, rngs=nnx.Rngs(0), **options)
    if decode:
        layer.init_cache(X.shape)
    return layer if decode else lambda x, **call: nnx.clone(layer)(x, **call)


def in_linen(decode=False, **options):
    layer = linen.MultiHeadDotProductAttention(2, decode=decode, **options)
    variables = layer.init(jax.random.key(0), X)

    def call(x, **call):
        y, changed = layer.apply(variables, x, rngs={"dropout": jax.random.key(1)}, mutable=["cache"], **call)
        variables.update(changed if decode else {})
        return y

    return call


@pytest.fixture(params=[in_nnx, in_linen], ids=["nnx", "linen"])
def build(request):
    return request.param


@pytest.mark.slow
def test_against_float64(rng):
    qkv, bias = tokens(rng, (LENGTH, LENGTH), (2, 2), batch=(2,)), Input.random(rng, (2, LENGTH, LENGTH))
    attend = attention_fn(masks.window(4, 4))
    check_rounded(
        lambda q, k, v, bias: attend(q, k, v, bias, SAME_DOCUMENT.astype("f"), is_causal=True),
        lambda q, k, v, bias: dense_attention(q, k, v, WINDOW & SAME_DOCUMENT, bias=bias)[0],
        *qkv,
        bias,
    )


@pytest.mark.quick(build=in_nnx)
@pytest.mark.parametrize(
    ("own", "given", "visible"),
    [
        (None, None, None),
        (masks.window(4), None, WINDOW),
        (None, SAME_DOCUMENT.astype("f"), SAME_DOCUMENT),
        (masks.window(4), SAME_DOCUMENT.astype("f"), WINDOW & SAME_DOCUMENT),
        (masks.window(4), masks.segments(IDS), WINDOW & SAME_DOCUMENT),
    ],
    ids=["none", "its own", "Flax's", "both", "two of jbs's"],
)
def test_masks(build, own, given, visible):
    ours, theirs = build(attention_fn=attention_fn(own)), build()
    dense = None if visible is None else np.broadcast_to(visible, SAME_DOCUMENT.shape)
    actual = jax.jit(with_gradients(lambda x: ours(x, mask=given)))(X)
    assert_same(actual, jax.jit(with_gradients(lambda x: theirs(x, mask=dense)))(X))


@pytest.mark.slow
def test_a_score_function(rng):
    def score_mod(score, b, h, i, j):
        return jnp.where(i - j > h, score, 2 * score)

    check_rounded(
        attention_fn(score_mod=score_mod),
        lambda *qkv: dense_attention(*qkv, score_mod=score_mod)[0],
        *tokens(rng, (20, 20)),
    )


@pytest.mark.thorough
def test_is_causal_and_grouped_heads():
    ours, theirs = in_nnx(attention_fn=attention_fn(), num_kv_heads=1), in_nnx(num_kv_heads=1)
    assert_same(ours(X, is_causal=True), theirs(X, mask=(DISTANCE >= 0)[None, None]))


@pytest.mark.thorough
@pytest.mark.quick(build=in_nnx, is_padded=True)
@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
def test_decoding_gives_what_the_whole_sequence_does(build, is_padded):
    """With padding on the left, which Flax ANDs into the mask of the cache."""
    is_real = (np.arange(LENGTH) >= np.array([[0], [3 * is_padded]]))[:, None, None, :]
    step = build(decode=True, attention_fn=attention_fn(masks.window(4)))
    actual = jnp.concatenate([step(X[:, [n]], mask=is_real if is_padded else None) for n in range(9)], axis=1)
    expected = np.asarray(build()(X, mask=WINDOW & is_real)[:, :9], float)
    assert_close(actual[0], expected[0])
    assert_close(actual[1, 3 * is_padded :], expected[1, 3 * is_padded :])


def by_distance(score, b, h, i, j):
    return score + (i - j) ** 2 / 8


@pytest.mark.thorough
def test_a_decoded_token_that_is_hidden_from_itself_keeps_its_position(build):
    attend, visible, calls = attention_fn(masks.window(4), score_mod=by_distance), DISTANCE > 1, []

    def recorded(q, k, v, mask=None, **_):
        calls.append((q, k, v, attend(q, k, v, mask=mask)))
        return calls[-1][-1]

    step = build(decode=True, attention_fn=recorded)
    for n in range(7):
        step(X[:, [n]], mask=visible[None, None, [n]])
    (q, k, v), actual = (np.asarray(x, np.float64) for x in calls[-1][:3]), calls[-1][3]
    scores = np.einsum("bnh,bsnh->bns", q[:, 0], k) / np.sqrt(8) + DISTANCE[6] ** 2 / 8
    weights = np.exp(scores) * (visible & WINDOW)[6]
    assert_close(actual[:, 0], np.einsum("bns,bsnh->bnh", weights / weights.sum(-1, keepdims=True), v))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_decoding_through_a_transformed_function(build, transform):
    """The layer's index belongs to an outer trace there, and would stay in `jit`'s cache."""
    attend = transform(lambda q, k, v, mask: attention_fn(masks.window(4))(q, k, v, mask=mask))
    step = build(decode=True, attention_fn=lambda q, k, v, mask=None, **_: attend(q, k, v, mask))
    actual = jnp.concatenate([step(X[:, [n]]) for n in range(7)], axis=1)
    assert_close(actual, np.asarray(build()(X, mask=WINDOW[None, None])[:, :7], float))


@pytest.mark.slow
def test_decoding_in_a_compiled_loop():
    layer = in_nnx(decode=True, attention_fn=attention_fn(masks.window(4)))

    @nnx.scan(in_axes=(nnx.Carry, 1, 0), out_axes=(nnx.Carry, 1))
    def step(layer, x, visible):
        return layer, layer(x[:, None], mask=visible[None, None, None])[:, 0]

    expected = in_nnx()(X, mask=(WINDOW & (DISTANCE > 0))[None, None])
    assert_close(step(layer, X, DISTANCE > 0)[1][:, 1:], np.asarray(expected[:, 1:], float))


@pytest.mark.slow
def test_a_lone_query_on_a_cache_of_the_callers():
    layer = in_nnx(attention_fn=attention_fn(masks.window(4)))
    actual = layer(X[:, [9]], inputs_k=X, mask=(DISTANCE >= 0)[None, None, [9]])
    assert_close(actual, np.asarray(in_nnx()(X, mask=WINDOW[None, None])[:, [9]], float))


def rotated(x, positions):
    """Rotary embeddings of `[..., length, heads, 8]`, as products of complex numbers."""
    angles = np.asarray(positions)[..., None, None] * 10_000.0 ** (-np.arange(4) / 4)
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


POSITIONS = np.stack([np.arange(LENGTH) % 7, 3 * (np.arange(LENGTH) % 11)])


@pytest.mark.quick(given="each sequence's")
@pytest.mark.parametrize("given", ["none", "shared", "each sequence's"])
def test_rotary_positions(rng, given):
    positions = {"none": None, "shared": POSITIONS[1], "each sequence's": POSITIONS}[given]
    places = np.arange(LENGTH) if positions is None else positions
    attend = attention_fn(masks.window(4), rope=nnx.RoPE())
    check_rounded(
        lambda q, k, v: attend(q, k, v, input_positions=positions),
        lambda q, k, v: dense_attention(rotated(q, places), rotated(k, places), v, WINDOW)[0],
        *(Input.random(rng, (2, LENGTH, heads, 8)) for heads in (4, 2, 2)),
    )


@pytest.mark.thorough
def test_decoding_with_rotary_positions():
    rope = nnx.RoPE(embedding_size=8, max_seq_len=LENGTH)
    step = in_nnx(decode=True, attention_fn=attention_fn(rope=rope))
    actual = jnp.concatenate([step(X[:, [n]]) for n in range(5)], axis=1)
    theirs = in_nnx(attention_fn=functools.partial(nnx.dot_product_attention_with_rope, rope=rope))
    assert_close(actual, np.asarray(theirs(X, is_causal=True)[:, :5], float))


@pytest.mark.thorough
def test_a_lone_query_in_cross_attention_is_rotated_at_position_0(rng):
    attend, visible = attention_fn(rope=nnx.RoPE(), decode=False), np.arange(LENGTH)[None] < 9
    check_rounded(
        lambda q, k, v: attend(q, k, v, mask=visible[None, None]),
        lambda q, k, v: dense_attention(q, rotated(k, np.arange(LENGTH)), v, visible)[0],
        *(Input.random(rng, (2, length, 2, 8)) for length in (1, LENGTH, LENGTH)),
    )


@pytest.mark.once
def test_positions_that_cannot_be_used_are_refused():
    layer = in_nnx(attention_fn=attention_fn(rope=nnx.RoPE()))
    with pytest.raises(ValueError, match=r"pass rope=nnx\.RoPE\(\)"):
        in_nnx(attention_fn=attention_fn())(X, input_positions=POSITIONS)
    with pytest.raises(ValueError, match=r"input_positions must be \[\.\.\., length\]"):
        layer(X, input_positions=POSITIONS.T)
    with pytest.raises(ValueError, match="must be as many"):
        layer(X, inputs_k=X[:, :5], input_positions=POSITIONS)
    decoder = in_nnx(decode=True, attention_fn=attention_fn(rope=nnx.RoPE(), decode=True))
    with pytest.raises(ValueError, match="does not keep the keys' positions"):
        decoder(X[:, :1], input_positions=POSITIONS[..., :1])
    for undecided in (layer, in_nnx(attention_fn=attention_fn(score_mod=by_distance))):
        with pytest.raises(ValueError, match=r"pass decode=True .* or decode=False"):
            undecided(X[:, :1], inputs_k=X, mask=jnp.ones((2, 1, 1, LENGTH)))
    with pytest.raises(TypeError, match="decode must be True, False or None"):
        attention_fn(decode="no")
    for rope in (True, nnx.RoPE):
        with pytest.raises(TypeError, match=r"rope must be an nnx\.RoPE"):
            attention_fn(rope=rope)


@pytest.mark.quick(build=in_nnx)
def test_the_layer_drops_out_only_in_training(build):
    def output(**options):
        return build(attention_fn=attention_fn(), **options)(X)

    np.testing.assert_array_equal(output(dropout_rate=0.5, deterministic=True), output())
    assert np.abs(output(dropout_rate=0.5, deterministic=False) - output()).max() > 0.1


@pytest.mark.quick(is_shared=True)
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_weights_that_dropout_keeps(is_shared):
    q, v = jnp.zeros((2, 32, 2, 8)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 2, 32))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": is_shared}
    weights = np.asarray(attention_fn()(q, q, v, **options))
    is_kept = weights > 0
    np.testing.assert_allclose(weights[is_kept], 1 / 32 / 0.75, rtol=1e-5)
    assert is_kept.mean() == pytest.approx(0.75, abs=0.05)
    assert (is_kept[0] == is_kept[1]).all() == (is_kept[:, :, 0] == is_kept[:, :, 1]).all() == is_shared


def test_the_layers_dtype(build):
    ours = build(attention_fn=attention_fn(), dtype=jnp.bfloat16)(X)
    assert ours.dtype == jnp.bfloat16
    assert_close(ours, np.asarray(build()(X), float), 0.03)


@pytest.mark.once
def test_what_a_fused_kernel_cannot_do_is_refused(build):
    with pytest.raises(ValueError, match="sow_weights must be False"):
        build(attention_fn=attention_fn())(X, sow_weights=True)
    with pytest.raises(ValueError, match="einsums"):
        attention_fn()(X, X, X, qk_attn_weights_einsum=jnp.einsum)
    with pytest.raises(ValueError, match="must end in 20 keys"):
        attention_fn()(X[:, :1, None], X[:, :, None], X[:, :, None], mask=np.ones((1, 1)))
