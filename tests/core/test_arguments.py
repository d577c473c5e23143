"""An argument of one kind is checked in one way, whichever function takes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.errors import check_refused, ones, sparse

pytestmark = pytest.mark.once

X, POOL, W = ones(4, 2, 8), ones(4, 4, 2, 8), ones(3, 8, 8)
ZEROS = np.zeros((4, 2), np.int32)
TOKENS, LAYER = {"q": X, "k": X, "v": X}, {"hidden": X, "weight": W[0]}
GOOD = {
    "attention": TOKENS,
    "ring_attention": TOKENS | {"axis_name": "x"},
    "selected_attention": TOKENS | {"indices": ZEROS[..., None]},
    "top_keys": {"q": X, "k": X, "n": 2},
    "paged_attention": {"q": X, "k_pages": POOL, "v_pages": POOL, "page_table": ZEROS, "kv_lengths": [1] * 4},
    "linear_log_probs": LAYER | {"index": ZEROS},
    "linear_cross_entropy": LAYER | {"labels": ZEROS},
    "moe": {"x": X[:, 0], "experts": ZEROS, "weights": ones(4, 2), "gate": W, "up": W, "down": W},
    "ragged_dot": {"x": X[:, 0], "w": W, "group_sizes": np.array([1, 2, 0])},
    "from_coordinates": {"values": X[:, 0, 0], "rows": np.arange(4), "columns": 0, "shape": (4, 4)},
}
OUTPUT_LAYER = ["linear_log_probs", "linear_cross_entropy"]


def call(function, **changes):
    """Traces the function where a mesh axis "x" is bound, and gives the result's shapes."""

    @jax.shard_map(mesh=jax.make_mesh((1,), ("x",)), in_specs=(), out_specs=jax.P(), check_vma=False)
    def run():
        return getattr(jbs, function)(**GOOD[function] | changes)

    return jax.eval_shape(run)


@pytest.mark.parametrize("function", ["attention", "ring_attention", "paged_attention", *OUTPUT_LAYER])
def test_softcap(function):
    for value, error, message in (
        (0, ValueError, "positive, or None for no cap, got 0"),
        (-1.0, ValueError, "positive, or None for no cap, got -1.0"),
        (np.inf, ValueError, "finite, got inf"),
        ("30", TypeError, "a real scalar, got '30'"),
        ([30.0], TypeError, r"a real scalar, got float64\[1\]"),
    ):
        with pytest.raises(error, match=f"^softcap must be {message}"):
            call(function, softcap=value)


@pytest.mark.parametrize("function", ["ring_attention", "moe", *OUTPUT_LAYER])
def test_axis_name(function):
    for value in ("y", 0, {"x"}, [["x"]], ("x", "x")):
        with pytest.raises(ValueError, match=r"^axis_name must name"):
            call(function, axis_name=value)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("paged_attention", "page_table"),
        ("selected_attention", "indices"),
        ("linear_log_probs", "index"),
        ("linear_cross_entropy", "labels"),
        ("moe", "experts"),
        ("ragged_dot", "group_sizes"),
        ("from_coordinates", "rows"),
    ],
)
def test_integers(function, name):
    good = GOOD[function][name]
    assert jax.tree.leaves(call(function, **{name: good.tolist()})) == jax.tree.leaves(call(function))
    for value, error, message in (
        (np.float32(good), TypeError, "integers, got float32"),
        (None, TypeError, "a dense array, got NoneType"),
        (sparse(16, 16), TypeError, "a dense array"),
        ([[0], [0, 1]], ValueError, "a dense array, or a list that makes one"),
    ):
        with pytest.raises(error, match=f"^{name} must be {message}"):
            call(function, **{name: value})


def test_a_listed_label_does_not_wrap_around():
    assert np.isnan(jbs.linear_log_probs(ones(1, 8), W[0], [2**32]))


@pytest.mark.parametrize(
    "function", ["attention", "ring_attention", "selected_attention", "top_keys", "moe", "ragged_dot", *OUTPUT_LAYER]
)
def test_operands_share_a_dtype_unless_one_is_weakly_typed(function):
    first, *others = (name for name, x in GOOD[function].items() if getattr(x, "dtype", None) == np.float32)
    halves = {name: np.float16(GOOD[function][name]) for name in others}
    with pytest.raises(TypeError, match=rf"^{first}\b.* must have one dtype, got float32.* and float16; use astype"):
        call(function, **halves)
    shape = GOOD[function][first].shape
    assert call(function, **halves, **{first: jnp.full(shape, 1.0)}) == call(
        function, **halves, **{first: ones(*shape, dtype=np.float16)}
    )
    with pytest.raises(TypeError, match=f"^{first} must be float32, bfloat16 or float16, got complex64"):
        call(function, **{first: jnp.full(shape, 1j)})


@pytest.mark.parametrize("change", [{"q": X[0]}, {"q": np.float16(X)}, {"q": X[..., :4]}, {"q_offset": [0, 0]}])
def test_errors_name_no_values_where_there_are_none(change):
    for run in (
        lambda: jbs.top_keys(**GOOD["top_keys"] | change),
        lambda: jbs.selected_attention(**GOOD["selected_attention"] | change | {"v": None, "value_size": 4}),
    ):
        check_refused(run, (TypeError, ValueError), r"^(?!.*\bv\b).*q and k")


@pytest.mark.parametrize(
    "run",
    [
        lambda dtype: jbs.ragged_dot(**GOOD["ragged_dot"], preferred_element_type=dtype),
        lambda dtype: jbs.matmul(sparse(16, 16), ones(16, 4), preferred_element_type=dtype),
        lambda dtype: jbs.entropy_from_logits(X, dtype=dtype),
        lambda dtype: jbs.mx4.dequantize(jbs.mx4.quantize(ones(32)), dtype=dtype),
    ],
    ids=["ragged_dot", "matmul", "logits", "dequantize"],
)
def test_a_result_dtype_that_does_not_exist(run):
    check_refused(lambda: run("bf16"), TypeError, "^(preferred_element_type|dtype) must be a dtype, got 'bf16'")
