"""What attention does to its scores and weights: bias, ALiBi, soft cap, sinks, relative terms and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_attention, check_rounded, kept_weights, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import RandomMasks
from tests.support.reference import Input, Pattern

SHAPE = (40, 70)


@pytest.mark.quick(shape=(2, 4, 40, 70))
@pytest.mark.interpret(shape=(4, 1, 70))
@pytest.mark.interpret(shape=(2, 1, 40, 1))
@pytest.mark.parametrize("shape", [(2, 4, *SHAPE), SHAPE, (4, 1, 70), (2, 1, 40, 1), ()], ids=str)
def test_dense_bias(rng, shape):
    qkv = tokens(rng, SHAPE, (4, 2), batch=(2,))
    check_attention(
        qkv, *RandomMasks(rng, SHAPE, (2,))(("window", "&", "lengths")), learned={"bias": Input.random(rng, shape)}
    )


@pytest.mark.thorough
@pytest.mark.quick(dynamic=True, batch=())
@pytest.mark.interpret(dynamic=False, batch=(2, 2))
@pytest.mark.parametrize(("batch", "block"), [((), 16), ((2, 2), (32, 128))], ids=str)
def test_sparse_bias(rng, dynamic, batch, block):
    bias = Input.random(rng, (*batch[:1], 2, *SHAPE), Pattern.random(rng, batch + SHAPE, block, dynamic=dynamic))
    check_attention(tokens(rng, SHAPE, batch=(2,)), *RandomMasks(rng, SHAPE)("causal"), learned={"bias": bias})


def test_a_bias_that_stands_for_a_mask(rng):
    """A row of the lowest float is an even average, as in `jax.nn`. A row of -inf sees nothing."""
    bias = np.where(rng.random(SHAPE) < 0.5, 0, np.finfo("f").min).astype("f")
    bias[3], bias[4], bias[5, :50] = np.finfo("f").min, -np.inf, -np.inf
    check_attention(tokens(rng, SHAPE), bias=bias)


@pytest.mark.quick(options={"scale": -0.5})
@pytest.mark.parametrize("options", [{"scale": -0.5}, {"scale": 0}, {"softcap": 1.5}, {"softcap": 1e4}], ids=str)
def test_fixed_scale_and_cap(rng, options):
    check_attention(tokens(rng, SHAPE), *RandomMasks(rng, SHAPE)("causal"), **options)


@pytest.mark.quick(name="sinks")
@pytest.mark.parametrize("name", ["alibi_slopes", "sinks"])
def test_a_value_for_each_head(rng, name):
    offset, values = np.array([30, -8], np.int32), Input(rng.random(4, np.float32) / 4)
    mask, visible = RandomMasks(rng, SHAPE, (2,), q_offset=offset)("causal")
    check_attention(tokens(rng, SHAPE, (4, 2), batch=(2,)), mask, visible, q_offset=offset, learned={name: values})


def test_slopes_far_from_the_keys(rng):
    """The scores, near -5e6, are exact in float32. Their log-sum-exp is not."""
    q, k, v = tokens(rng, SHAPE)
    q.values[:] = 0
    check_attention((q, k, v), q_offset=10**7, alibi_slopes=np.full(2, 0.5, "f"))


def relatives(rng, shape, batch):
    """Makes two embeddings from their tables: one over the tokens' positions, and one over data with gaps."""
    positions = [np.arange(size, dtype=np.int32) for size in shape]
    data = [rng.integers(0, 9, (*batch, size), np.int32) for size in shape]
    valid = [rng.random((*batch, size)) < 0.8 for size in shape]
    return lambda first, second: [jbs.Relative(first, *positions, -3, 5), jbs.Relative(second, *data, 1, 2, *valid)]


@pytest.mark.thorough
def test_relative_embeddings(rng):
    made, (mask, visible) = relatives(rng, SHAPE, (2,)), RandomMasks(rng, SHAPE, (2,))("lengths")
    check_rounded(
        lambda q, k, v, *tables: jbs.attention(q, k, v, mask, relative=made(*tables)),
        lambda q, k, v, *tables: dense_attention(q, k, v, visible, relative=made(*tables))[0],
        *tokens(rng, SHAPE, batch=(2,)),
        *(Input(rng.normal(0, 0.2, (2, rows, 16)).astype("f")) for rows in (9, 2)),
    )


@pytest.mark.interpret
def test_relative_positions_whose_difference_overflows(rng):
    positions = [rng.choice([-(2**31), -5, 0, 2, 2**31 - 2, 2**31 - 1], size) for size in SHAPE]
    check_rounded(
        lambda *x: jbs.attention(*x[:3], relative=jbs.Relative(x[3], *positions, -3, 5)),
        lambda *x: dense_attention(*x[:3], relative=[jbs.Relative(x[3], *positions, -3, 5)])[0],
        *tokens(rng, SHAPE),
        Input(rng.normal(0, 0.2, (2, 9, 16)).astype("f")),
    )


def test_traced_relative_positions_beyond_int32():
    x, table = jnp.ones((2, 1, 8)), jnp.ones((1, 2, 8))
    attend = jax.jit(lambda positions: jbs.attention(x, x, x, relative=jbs.Relative(table, positions, positions, 0, 1)))
    assert jnp.isfinite(attend(np.uint32([0, 2**31 - 1]))).all()
    assert jnp.isnan(attend(np.uint32([0, 2**31]))).all()


@pytest.mark.quick(has_sinks=True)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_log_sum_exp(rng, has_sinks):
    mask, visible = RandomMasks(rng, SHAPE, (2,))("lengths")

    def both(attend):
        def joined(q, k, v, *sinks):
            out, lse = attend(q, k, v, sinks=sinks[0] if sinks else None)
            return out + jnp.where(lse == -jnp.inf, 7, lse)[..., None]

        return joined

    check_rounded(
        both(lambda *qkv, sinks: jbs.attention(*qkv, mask, sinks=sinks, return_lse=True)),
        both(lambda *qkv, sinks: dense_attention(*qkv, visible, sinks=sinks)),
        *tokens(rng, SHAPE, batch=(2,)),
        *[Input.random(rng, (2,))] * has_sinks,
    )


@pytest.mark.thorough
def test_dropout_drops_its_share_independently():
    kept = kept_weights((64, 128), 2, (2,), dropout_rate=0.25, dropout_key=jax.random.key(0))
    np.testing.assert_allclose(kept[kept != 0], 4 / 3, rtol=1e-6)
    is_dropped = kept == 0
    assert abs(is_dropped.mean() - 0.25) < 0.01
    other_key = kept_weights((64, 128), 2, (2,), dropout_rate=0.25, dropout_key=jax.random.PRNGKey(1)) == 0
    for neighbours in (other_key, *(np.roll(is_dropped, 1, axis) for axis in range(4))):
        assert abs((is_dropped & neighbours).mean() - 0.25**2) < 0.006


@pytest.mark.skipif(jbs.current_backend() != "triton", reason="needs two backends in one process")
def test_dropout_is_the_same_on_each_backend():
    dropout = {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
    with jbs.use_backend("xla"):
        expected = kept_weights(SHAPE, 2, (), **dropout)
    np.testing.assert_array_equal(kept_weights(SHAPE, 2, (), **dropout) == 0, expected == 0)


@pytest.mark.thorough
@pytest.mark.quick(architecture=90, size=128)
@pytest.mark.interpret(architecture=80, size=16)
@pytest.mark.parametrize(
    ("shape", "size", "dtype"), [((130, 140), 128, "bfloat16"), ((2, 250), 16, "float32")], ids=["training", "decoding"]
)
def test_everything_at_once(rng, architecture, shape, size, dtype):
    """Dropout's pattern is read from a forward pass with other tiles, and must hold for the gradients too."""
    dropout = {"dropout_rate": 0.2, "dropout_key": jax.random.key(3)}
    kept, made = kept_weights(shape, 2, (), **dropout), relatives(rng, shape, ())
    mask, visible = RandomMasks(rng, shape, q_offset=200)("causal")
    names = "scale", "softcap", "alibi_slopes", "sinks", "bias"
    sizes = (), (), (2,), (2,), (2, *shape), (2, 9, size), (2, 2, size)
    gains = 0.1, 1, 0.01, 1, 1, 0.05, 0.05
    learned = [Input(np.float32(gain * rng.uniform(0.5, 1.5, each))) for gain, each in zip(gains, sizes, strict=True)]

    def options(values):
        return dict(zip(names, values, strict=False), relative=made(*values[5:]), q_offset=200)

    check_rounded(
        lambda q, k, v, *values: jbs.attention(q, k, v, mask, **options(values), **dropout, reproducible=False),
        lambda q, k, v, *values: dense_attention(q, k, v, visible, **options(values), kept=kept)[0],
        *tokens(rng, shape, sizes=(size, size), dtype=dtype),
        *learned,
        looseness=4,  # A scalar's gradient is one sum over all scores, and most of it cancels.
    )


def test_scores_far_from_zero(rng):
    q, k, v = tokens(rng, SHAPE)
    q.values[..., 0], k.values[..., 0] = 20, -20
    check_rounded(
        lambda *qkv: jbs.attention(*qkv, masks.causal()),
        lambda *qkv: dense_attention(*qkv, np.tri(*SHAPE, dtype=bool))[0],
        q,
        k,
        v,
        looseness=20,
    )
