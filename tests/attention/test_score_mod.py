"""`score_mod`: the arrays that it closes over, what is hoisted out of the kernels, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.expressions.binding import Binder, Coordinates
from jbs.ops.attention.scores import traced_score_mod
from tests.attention.checks import check_attention, check_rounded, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import SCORE_MODS, check_score_mod
from tests.masks.reference import RandomMasks
from tests.support.reference import Input, assert_close

pytestmark = pytest.mark.usefixtures("default_promotion")

SHAPE = (70, 90)


@pytest.mark.quick(name="by distance")
@pytest.mark.interpret(name="by distance")
@pytest.mark.interpret(name="graph")
@pytest.mark.interpret(name="forgetting")
@pytest.mark.parametrize("name", SCORE_MODS)
def test_arrays_get_gradients(rng, name):
    check_score_mod(rng, name, tokens(rng, SHAPE, (4, 2), batch=(2,)), *RandomMasks(rng, SHAPE, (2,))("window"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORE_MODS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 300), "float32"), ((5, 150), "float16"), ((35, 1), "float32")], ids=str
)
def test_few_queries_or_keys(rng, name, shape, dtype):
    check_score_mod(rng, name, tokens(rng, shape, (6, 2), batch=(2,), dtype=dtype))


@pytest.mark.once
@pytest.mark.parametrize("name", SCORE_MODS)
def test_what_the_kernels_are_left_to_read(name):
    make, shapes, kinds = SCORE_MODS[name]
    arrays = [jnp.ones(shape) for shape in shapes(2, 4, *SHAPE)]
    binder = Binder(Coordinates(SHAPE, batch=(2,), heads=4))
    function = binder.bind(binder.call(traced_score_mod(make(*arrays)), binder.product))
    assert sorted(function.kinds) == sorted(kinds.split())


@pytest.mark.slow
def test_it_runs_after_the_built_in_terms(rng):
    learned = {"bias": Input.random(rng, SHAPE), "alibi_slopes": Input(np.float32([0.1, 0.02]))}
    check_attention(tokens(rng, SHAPE), learned=learned, softcap=2.0, score_mod=lambda x, b, h, i, j: jnp.sin(x))


@pytest.mark.slow
def test_b_counts_every_batch_axis_but_not_that_of_vmap(rng):
    qkv = [x.operand for x in tokens(rng, (5, 6), batch=(2, 2, 3))]

    def score_mod(x, b, h, i, j):
        return jnp.where(j == b, x, -jnp.inf)

    out = jax.vmap(lambda *qkv: jbs.attention(*qkv, score_mod=score_mod))(*qkv)
    values = np.asarray(qkv[2]).reshape(2, 6, 6, 1, 16)[:, range(6), range(6)].reshape(2, 2, 3, 1, 1, 16)
    assert_close(out, np.broadcast_to(values, out.shape))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by distance", "graph", "forgetting"])
def test_vmap_over_the_arrays(rng, name):
    make, shapes, _ = SCORE_MODS[name]

    def mapped(attention):
        return lambda q, k, v, *arrays: jax.vmap(lambda *x: attention(q, k, v, score_mod=make(*x)))(*arrays)

    arrays = [Input.random(rng, (3, *shape)) for shape in shapes(1, 2, 20, 30)]
    check_rounded(
        mapped(jbs.attention),
        mapped(lambda *x, **o: dense_attention(*x, **o)[0]),
        *tokens(rng, (20, 30)),
        *arrays,
        looseness=4,
    )


@pytest.mark.interpret
def test_a_score_of_minus_infinity_hides_its_key(rng):
    """NaN is in the hidden keys and values, and in the function's derivative there. The first query sees nothing."""
    q, k, v = tokens(rng, (20, 40))
    k.values[20:], v.values[20:] = np.nan, np.nan

    def ours(q, k, v):
        return jbs.attention(q, k, v, score_mod=lambda x, b, h, i, j: jnp.where(j < i, x * jnp.sqrt(i - j), -jnp.inf))

    def reference(q, k, v):
        k, v = (jnp.where(np.arange(40)[:, None, None] < 20, x, 0) for x in (k, v))
        visible = np.tri(20, 40, -1, dtype=bool)
        return dense_attention(q, k, v, visible, score_mod=lambda x, b, h, i, j: x * jnp.sqrt(abs(i - j)))[0]

    check_rounded(ours, reference, q, k, v, looseness=4)


@pytest.mark.quick(name="decay")
@pytest.mark.parametrize("name", ["decay", "log", "unused row"])
def test_hidden_entries_add_nothing_to_a_hoisted_gradient(rng, name):
    """Each function is infinite or NaN at some distances or rows that the mask hides. The reference avoids those."""
    functions = {
        "decay": lambda w, x, h, i, j: x * w[h] ** (i - j),
        "log": lambda w, x, h, i, j: x - w[h] * jnp.log(1 + i - j),
        "unused row": lambda w, x, h, i, j: x * (w[h] * jnp.log(i + 1) / 4),
    }
    fn, options = functions[name], {"q_positions": np.arange(-1, 149)} if name == "unused row" else {}

    def ours(q, k, v, w):
        return jbs.attention(q, k, v, is_causal=True, score_mod=lambda x, b, *place: fn(w, x, *place), **options)

    def reference(q, k, v, w):
        visible = np.tri(150, k=-len(options), dtype=bool)
        return dense_attention(
            q, k, v, visible, score_mod=lambda x, b, h, i, j: fn(w, x, h, jnp.maximum(i, j), j), **options
        )[0]

    check_rounded(ours, reference, *tokens(rng, (150, 150)), Input(np.float32([0.5, 0.9])), looseness=8)


@pytest.mark.slow
def test_what_does_not_depend_on_the_arguments_may_be_anything(rng):
    def score_mod(x, b, h, i, j):
        return x + jnp.sort(jax.random.normal(jax.random.key(1), (90,), "f"))[j]

    check_attention(tokens(rng, SHAPE), score_mod=score_mod)


@pytest.mark.slow
def test_no_queries():
    k, bias = jnp.ones((3, 1, 8)), jnp.ones((0, 3))
    assert jbs.attention(k[:0], k, k, score_mod=lambda x, b, h, i, j: x + bias[i, j]).shape == (0, 1, 8)


@pytest.mark.slow
def test_custom_derivatives_are_kept(rng):
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-2 * g,))
    check_attention(tokens(rng, SHAPE), score_mod=lambda x, b, h, i, j: reversed_gradient(x) + jax.nn.relu(x - x))


@pytest.mark.slow
@pytest.mark.parametrize("index", [lambda i, j: j // 10, lambda i, j: (i * j) % 2 + j // 10], ids=["hoisted", "table"])
def test_nan_reaches_only_the_entries_that_it_touches(rng, index):
    q, k, v = (x.operand for x in tokens(rng, (40, 40)))

    def gradient(v):
        def loss(table):
            mask = masks.segments(np.arange(40) // 20)
            return jbs.attention(q, k, v, mask, score_mod=lambda x, b, h, i, j: x + table[index(i, j) + j // 20]).sum()

        return np.asarray(jax.grad(loss)(jnp.zeros(6)))

    spoiled = gradient(v.at[25].set(jnp.nan))
    assert np.isnan(spoiled[3:5]).all()
    assert_close(spoiled[:3], gradient(v)[:3], 1e-4)


def test_new_values_do_not_recompile(rng):
    q, k, v = (x.operand for x in tokens(rng, (8, 8)))

    @jax.jit
    def attend(mask, table):
        return jbs.attention(q, k, v, mask, score_mod=lambda x, b, h, i, j: x + table[j])

    for key in range(3):
        is_allowed, table = jnp.arange(8) <= key, 100.0 * jnp.arange(8)
        out = attend(masks.from_mod(lambda b, h, i, j, is_allowed=is_allowed: is_allowed[j]), table + key)
        assert_close(out, np.broadcast_to(v[key], out.shape))
    assert attend._cache_size() == 1


@pytest.mark.once
def test_no_buffer_grows_with_all_the_scores():
    def loss(q, table):
        return jbs.attention(
            q, q, q, score_mod=lambda x, b, h, i, j: x + table[jnp.clip(i - j, 0, 31)] + table[i * j % 32]
        ).sum()

    q = jax.ShapeDtypeStruct((65536, 1, 16), "float32")
    compiled = jax.jit(jax.grad(loss, 1)).lower(q, jnp.zeros(32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 65536**2 // 8  # a bit for each score


WIDE = np.ones((4, 500), "f")
REFUSED = {
    "`cumsum`": (NotImplementedError, lambda x, *_: jnp.cumsum(jnp.stack([x, x]))[1]),
    "`while`": (NotImplementedError, lambda x, *_: jax.lax.while_loop(lambda x: x < 1, jnp.exp, x)),
    "complex64": (NotImplementedError, lambda x, *_: abs(x * 1j)),
    "over 128 entries": (ValueError, lambda x, b, h, i, j: x + jnp.asarray(WIDE)[h].sum()),
    "must return a scalar": (ValueError, lambda x, *_: x * jnp.ones(2)),
    "got NoneType": (TypeError, lambda *_: None),
    "belongs in masks.from_mod": (TypeError, lambda x, b, h, i, j: i >= j),
    "jnp.asarray on each array": (TypeError, lambda x, b, h, i, j: x + WIDE[h, j]),
    "must be a function": (TypeError, 3.0),
    "too many positional": (TypeError, lambda b, h, i, j: i - j),
    "not lists": (TypeError, lambda x, b, h, i, j: x + [1, 2][h]),
    "use jnp.where": (TypeError, lambda x, b, h, i, j: x if i > j else 0),
}


@pytest.mark.once
@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    (error, score_mod), x = REFUSED[message], jnp.ones((4, 4, 8))
    with pytest.raises(error, match=f"score_mod.*{message}"):
        jbs.attention(x, x, x, score_mod=score_mod)
