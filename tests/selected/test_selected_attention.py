"""The values and gradients of `selected_attention`, over shapes, dtypes and options."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jbs
from jbs import masks
from tests.selected.checks import BLOCKS_AND_KEYS, EACH_ROUTE, Call, assert_matches, normal


@pytest.mark.quick(route="blocks")
@pytest.mark.quick(route="latent")
@pytest.mark.interpret(route="blocks")
@EACH_ROUTE
def test_values_and_gradients(rng, route):
    Call.on(route, rng).check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "heads", "dtype"),
    [
        (1, (2, 2), "bfloat16"),
        (2, (3, 1), "float16"),
        (4, (32, 2), "bfloat16"),
        (8, (128, 1), "float16"),
        (16, (4, 2), "float16"),
        (32, (128, 1), "bfloat16"),
        (64, (32, 2), "bfloat16"),
        (128, (3, 1), "bfloat16"),
    ],
)
def test_blocks_and_groups(rng, block, heads, dtype):
    """The last block is ragged, and the first queries see few of their keys."""
    keys = 3 * max(block, 16) + 5
    call = Call.random(rng, (70 if heads[0] < 16 else 19, keys), heads=heads, size=32, block=block, n=4, dtype=dtype)
    (i, j), offset = call.positions, keys - len(call.q) - 3
    call.check(j <= i + offset, is_causal=True, q_offset=offset)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "size", "value_size", "dtype"),
    [
        ("blocks", 1, 1, "float32"),
        ("blocks", 41, 7, "bfloat16"),
        ("blocks", 256, 256, "float32"),
        ("keys", 7, 41, "float16"),
        ("keys", 256, 256, "bfloat16"),
        ("keys", 576, 512, "float32"),
        ("latent", 576, 512, "float32"),
    ],
)
def test_head_sizes(rng, route, size, value_size, dtype):
    Call.on(route, rng, size=size, value_size=value_size, dtype=dtype).check()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(256, "bfloat16"), (128, "float32")])
def test_blocks_too_large_for_a_program_are_cut_up(rng, size, dtype):
    call = Call.random(rng, (70, 300), heads=(2, 1), size=size, block=128, n=2, dtype=dtype)
    i, j = call.positions
    call.check(j <= i + 200, is_causal=True, q_offset=200)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    ("heads", "dtype", "block", "n"),
    [
        ((16, 1), "float16", 1, 150),
        ((128, 1), "bfloat16", 1, 200),
        ((6, 2), "bfloat16", 4, 9),
    ],
)
def test_deepseeks_latent(rng, heads, dtype, block, n):
    """There are more tokens than a GPU has multiprocessors, and the first few see no key."""
    call = Call.on("wide latent", rng, (150, 333), heads=heads, dtype=dtype, block=block, n=n)
    i, j = call.positions
    call.check(j < 2 * i - 4, mask=masks.ranges(0, 2 * i[:, 0] - 4))


@pytest.mark.slow
@BLOCKS_AND_KEYS
def test_heads_may_share_indices(rng, route):
    Call.on(route, rng, shared=True, heads=(12, 3), batch=(2,)).check()


@pytest.mark.slow
def test_selecting_every_block_is_dense_attention(rng):
    call = Call.on("blocks", rng)
    call.indices[:] = [2, 0, 1]
    actual = call.check()
    out, lse = jbs.attention(call.q, call.k, call.v, return_lse=True)
    assert_matches({"out": out, "lse": lse}, actual)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "scale"),
    [
        ("blocks", np.float32(0.4)),
        ("blocks", np.float32(0)),
        ("latent", np.float32(-0.2)),
        ("wide latent", np.float32(0.03)),
        ("blocks", -0.3),
        ("blocks", 0.0),
    ],
    ids=repr,
)
def test_scale(rng, route, scale):
    """A NumPy scalar is traced, and its gradient is checked."""
    call = Call.on(route, rng)
    actual, expected = call.run(scale=scale), call.expected(scale=scale)
    if "scale" in actual and not scale:  # The queries have no gradient to judge the scale's error against.
        np.testing.assert_allclose(actual.pop("scale"), expected["scale"], rtol=1e-3)
    assert_matches(actual, expected, looseness=1.5)


@pytest.mark.slow
def test_default_precision_is_close(rng):
    Call.on("blocks", rng, size=64).check(looseness=200, precision="default")


@pytest.mark.slow
@pytest.mark.parametrize(("route", "name"), [("blocks", "k"), ("keys", "q"), ("keys", "v")])
def test_one_gradient_alone(rng, route, name):
    call = Call.on(route, rng)
    call.dlse[:] = 0
    arrays = {"q": call.q, "k": call.k, "v": call.v, "indices": call.indices}
    out, pullback = jax.vjp(lambda x: jbs.selected_attention(**arrays | {name: x}, block=call.block), arrays[name])
    assert_matches({"out": out, name: pullback(call.dout)[0]}, call.expected())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "q", "kv", "indices"),
    [("blocks", (2, 1), (3,), (2, 3)), ("latent", (3,), (2, 1), ())],
    ids=str,
)
def test_batches_broadcast(rng, route, q, kv, indices):
    def part(x, batch):
        return (
            None if x is None else x.reshape(6, *x.shape[2:])[: np.prod(batch, dtype=int)].reshape(batch + x.shape[2:])
        )

    call = Call.on(route, rng, batch=(2, 3))
    call.q, call.k, call.v, call.indices = map(part, (call.q, call.k, call.v, call.indices), (q, kv, kv, indices))
    call.check()


@pytest.mark.slow
@pytest.mark.interpret(route="keys")
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("route", "changes"),
    [
        ("blocks", {"shape": (23, 45), "batch": (2,)}),
        ("keys", {"shape": (5, 45)}),
        ("latent", {"shape": (23, 45), "batch": (2,), "n": 150}),
        pytest.param("wide latent", {"shape": (5, 300), "block": 128, "n": 60}, marks=pytest.mark.large),
    ],
)
def test_several_chunks(rng, route, changes):
    """The chunks do not end where heads do. The latents' lists are so long that even their forward pass is chunked."""
    call = Call.on(route, rng, **changes)
    call.indices[..., 0] = 0
    i, j = call.positions
    call.check(j <= i + 20, is_causal=True, q_offset=20)


@pytest.mark.slow
@pytest.mark.parametrize(("route", "length", "n"), [("keys", 1, 300), ("blocks", 3, 20), ("wide latent", 2, 400)])
def test_decoding(rng, route, length, n):
    """So few tokens are split over several programs each. The last sequence leaves most of those with no key."""
    call, offsets = Call.on(route, rng, (length, 600), n=n, batch=(3,)), np.array([597, 250, 2], np.int32)
    i, j = call.positions
    if jbs.current_backend() != "xla":
        assert "attention_merge" in call.kernels(is_causal=True, q_offset=offsets)
    call.check(j <= i + offsets[:, None, None], is_causal=True, q_offset=offsets)


@pytest.mark.slow
@BLOCKS_AND_KEYS
def test_a_traced_offset_may_lie_far_from_the_keys(rng, route):
    call = Call.on(route, rng)
    i, j = call.positions
    for offset in (0, 24, -9, -100, 1000, 2**29, -(2**29)):
        call.check(j <= i + offset, is_causal=True, q_offset=np.int32(offset))


@pytest.mark.slow
def test_eager_calls_take_lists_and_numpy_arrays(rng):
    q, k, v = normal(rng, 2, 1, 8), normal(rng, 6, 1, 8), normal(rng, 6, 1, 3)
    out = jbs.selected_attention(q, k, v, [[[4, 4]], [[-1, 2]]])
    np.testing.assert_allclose(out, v[[4, 2]], rtol=1e-5)


@pytest.mark.slow
@hypothesis.settings(max_examples=5)
@hypothesis.given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 150)),
    groups=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    sizes=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    block=st.sampled_from([16, 1, 2, 4, 8, 32, 64, 128]),
    n=st.integers(1, 6),
    flags=st.fixed_dictionaries({"latent": st.booleans(), "shared": st.booleans()}),
    window=st.integers(0, 150),
    seed=st.integers(0, 2**16),
)
def test_random_problems(shape, groups, sizes, block, n, flags, window, seed):
    heads, value_size = (groups[0] * groups[1], groups[0]), min(sizes) if flags["latent"] else sizes[1]
    rng, offset = np.random.default_rng(seed), shape[1] - shape[0]
    call = Call.random(rng, shape, heads=heads, size=sizes[0], value_size=value_size, block=block, n=n, **flags)
    i, j = call.positions
    call.check(abs(i + offset - j) <= window, mask=masks.window(window, window), q_offset=offset)
