"""Graph attention's fused kernels: each way to fill a tile, long rows, constant arrays, and any derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.ops.common import csr_config
from tests.attention.checks import check_attention, check_large_scores, check_rounded, kept_weights, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import SCORE_MODS
from tests.graphs.inputs import skewed
from tests.support.float64 import check_program
from tests.support.reference import Input, Pattern
from tests.support.safety import check_garbage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]
SHAPE = (7, 10)


def leaky_relu(score, *_):
    return jax.nn.leaky_relu(score, 0.2)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("has_short_rows", [False, True])
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype"),
    [
        ((4, 4), (2, 32), "float32"),
        ((4, 2), (32, 32), "float32"),
        ((1, 1), (2, 128), "float32"),
        ((3, 3), (3, 8), "bfloat16"),
        ((2, 1), (72, 40), "float16"),
        ((9, 3), (1, 1), "float32"),
        ((1, 1), (576, 512), "float32"),
    ],
    ids=str,
)
def test_heads_of_each_size(rng, monkeypatch, short_pieces, heads, sizes, dtype, has_short_rows, is_cached):
    monkeypatch.setattr(csr_config, "_SHORT_ROW", 99 if has_short_rows else 0)
    monkeypatch.setattr(csr_config, "_CACHED_BYTES", 2**25 if is_cached else 0)
    pattern = skewed(rng, SHAPE, dynamic=has_short_rows)
    options = {"score_mod": leaky_relu} if sizes[0] < 4 else {}
    check_attention(tokens(rng, SHAPE, heads, sizes, dtype=dtype), pattern.layout, pattern.entries, **options)


@pytest.mark.parametrize("block", [1, (2, 4)], ids=str)
def test_pieces_of_pieces(rng, monkeypatch, short_pieces, block, dynamic):
    monkeypatch.setattr(csr_config, "_SCATTERED_BYTES", 256)
    pattern = skewed(rng, (41, 43), block, dynamic)
    check_attention(tokens(rng, (41, 43), (2, 2), (8, 16)), pattern.layout, pattern.entries)


@pytest.mark.parametrize("name", SCORE_MODS)
def test_a_score_function_with_constant_arrays(rng, name):
    (make, shapes, _), pattern = SCORE_MODS[name], Pattern.random(rng, SHAPE, (2, 4), 0.6, dynamic=True)
    score_mod = make(*(jnp.asarray(Input.random(rng, shape).values) for shape in shapes(2, 2, *SHAPE)))
    qkv = tokens(rng, SHAPE, (2, 1), (4, 3), batch=(2,))
    check_attention(qkv, pattern.layout, pattern.entries, score_mod=score_mod, looseness=4)


def test_a_gat_layer_with_dropout(rng, dynamic):
    pattern, dropout = skewed(rng, (8, 8), dynamic=dynamic), {"dropout_rate": 0.3, "dropout_key": jax.random.key(0)}
    kept = kept_weights((8, 8), 4, (), **dropout)

    def ours(h, a, b):
        q, k = jnp.stack([a, jnp.ones_like(a)], -1), jnp.stack([jnp.ones_like(b), b], -1)
        return jbs.attention(q, k, h, pattern.layout, scale=1.0, score_mod=leaky_relu, **dropout)

    def reference(h, a, b):
        weights = jax.nn.softmax(leaky_relu(a.T[:, :, None] + b.T[:, None]), where=pattern.entries)
        return jnp.einsum("nij,jnd->ind", weights * kept, h)

    check_rounded(ours, reference, *(Input.random(rng, shape) for shape in ((8, 4, 8), (8, 4), (8, 4))))


@pytest.mark.parametrize("size", [8, 2048])
def test_large_scores(rng, size):
    pattern = skewed(rng, (9, 9))
    check_large_scores(rng, (9, 2, 16), size, "float32", pattern.layout, pattern.entries)


def test_a_row_whose_scores_are_all_minus_infinity_gives_zero(rng):
    pattern = skewed(rng, SHAPE)
    hidden = (np.arange(7)[:, None] == 2) | (np.arange(10) % 3 == 1)
    bias = np.where(hidden, -np.inf, 0).astype(np.float32)
    check_rounded(
        lambda *qkv: jbs.attention(*qkv, pattern.layout, bias=bias),
        lambda *qkv: dense_attention(*qkv, pattern.entries & ~hidden)[0],
        *tokens(rng, SHAPE, sizes=(4, 3)),
    )


def loss(fn):
    return lambda *x: sum(jnp.sin(result).sum() for result in fn(*x))


def square_of_gradient(fn):
    return lambda *x: (jax.grad(loss(fn))(*x) ** 2).sum()


def transposed(fn, *args):
    result, pullback = jax.vjp(fn, *args)
    return jax.linear_transpose(pullback, result)


PROGRAMS = {
    "grad of q": lambda fn, q, k, v: jax.grad(loss(fn))(q[0], k[0], v[0]),
    "grad of shared k and v": lambda fn, q, k, v: jax.grad(loss(jax.vmap(fn, (0, None, None))), (1, 2))(q, k[0], v[0]),
    "grad of a shared q": lambda fn, q, k, v: jax.grad(loss(jax.vmap(fn, (None, 0, 0))))(q[0], k, v),
    "vmap of grad": lambda fn, q, k, v: jax.vmap(jax.grad(loss(fn), (0, 1)), (None, None, 0))(q[0], k[0], v),
    "jacrev": lambda fn, q, k, v: jax.jacrev(lambda *x: fn(*x)[0][1, 0], (0, 1, 2))(q[0], k[0], v[0]),
    "jvp": lambda fn, *x: jax.jvp(fn, *zip(*x, strict=True)),
    "jvp of grad": lambda fn, *x: jax.jvp(jax.grad(loss(fn), (0, 1, 2)), *zip(*x, strict=True)),
    "transpose of a pullback": lambda fn, q, k, v: transposed(fn, q[0], k[0], v[0])((q[1], k[1], v[1])),
    "grad of grad": lambda fn, *x: jax.grad(square_of_gradient(fn), (0, 1, 2))(*x),
    "grad of a checkpointed scan": lambda fn, q, k, v: jax.grad(
        lambda *x: jax.lax.scan(jax.checkpoint(lambda q, kv: (fn(q, *kv)[0], None)), x[0], x[1:])[0].sum(), (0, 1, 2)
    )(q[0], k, v),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_in_a_program(rng, name, dynamic):
    pattern = Pattern.random(rng, (4, 5), 1, 0.5)
    pattern.mask[:, 1] = True  # A row with no edge would have a log-sum-exp of -inf.
    layout = pattern.layout.with_capacity(20) if dynamic else pattern.layout
    check_program(
        PROGRAMS[name],
        lambda *qkv: jbs.attention(*qkv, layout, softcap=2.0, return_lse=True),
        lambda *qkv: dense_attention(*qkv, pattern.entries, softcap=2.0),
        *(x.values for x in tokens(rng, (4, 5), sizes=(2, 2), batch=(2,))),
        floor=0.25,
    )


def test_garbage_in_a_layout_leads_outside_no_buffer(rng, short_pieces):
    def step(layout):
        out, pullback = jax.vjp(lambda *qkv: jax.vmap(jbs.attention)(*qkv, layout), *[jnp.ones((2, 6, 2, 4))] * 3)
        return [out, *pullback(out)]

    check_garbage(rng, jax.jit(step), skewed(rng, (2, 6, 6), dynamic=True).layout)


@pytest.mark.once
@pytest.mark.parametrize("is_learned", [False, True])
def test_only_a_learned_array_takes_separate_operations(rng, is_learned):
    layout, x, slopes = skewed(rng, (6, 6)).layout, np.ones((6, 2, 4), "f"), np.ones(2, "f")
    step = jax.grad(
        lambda x, slopes: jbs.attention(x, x, x, layout, alibi_slopes=slopes).sum(), (0, 1)[: 1 + is_learned]
    )
    others = ["csr_sddmm_kernel"] if is_learned else ["graph_backward_kernel", "graph_forward_kernel"]
    assert jbs.kernels_used(step, x, slopes, gpu="H100") == ["csr_reduce_kernel", *others]
