"""Bad arguments of the paged operations raise an error that names the first fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.support.errors import check_refused, ones

pytestmark = pytest.mark.once

Q, POOL = ones(5, 4, 8), ones(6, 4, 2, 8)
TABLES = {"page_table": [[0, 1, -1], [2, 3, 4]], "kv_lengths": [5, 9], "q_starts": [0, 3, 4]}


def attend(**changes):
    return jbs.paged_attention(**{"q": Q, "k_pages": POOL, "v_pages": POOL, **TABLES, **changes})


def append(**changes):
    return jbs.append_to_pages(**{"pages": POOL, "new": Q[:, :2], **TABLES, **changes})


@pytest.mark.parametrize("operation", [attend, append])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"page_table": [[0, 6, -1], [2, 3, -4]]}, ValueError, r"page_table\[0, 1\] is 6, .* 6 pages"),
        ({"page_table": [[0, 1, -1], [2, 3, -1]]}, ValueError, r"page_table\[1, 2\] is -1"),
        ({"page_table": [0, 1]}, ValueError, r"page_table must be \[sequences, most pages\]"),
        ({"page_table": ones(2, 3)}, TypeError, "page_table must be integers"),
        ({"kv_lengths": [2, 13]}, ValueError, r"kv_lengths\[0\] .* from 3 to 12, got 2"),
        ({"kv_lengths": [5, 13]}, ValueError, r"kv_lengths\[1\] .* from 1 to 12, got 13"),
        ({"kv_lengths": [5, 2**32 + 9]}, ValueError, "kv_lengths must fit int32"),
        ({"kv_lengths": [5]}, ValueError, r"kv_lengths must be \[2\]"),
        ({"q_starts": [1, 3, 4]}, ValueError, r"q_starts\[0\] must be 0"),
        ({"q_starts": [0, 3, 2]}, ValueError, r"q_starts\[2\] must be from 3"),
        ({"q_starts": [0, 6, 7]}, ValueError, r"q_starts\[1\] .* to 5, the number of rows, got 6"),
        ({"q_starts": [0, 3]}, ValueError, r"q_starts must be \[3\]"),
        ({"q_starts": None}, ValueError, "each of the 2 sequences has one new token, but there are 5"),
    ],
)
def test_tables(operation, changes, error, message):
    check_refused(lambda: operation(**changes), error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[None]}, ValueError, r"q must be \[tokens, heads, head size\]"),
        ({"q": Q[:, :3]}, ValueError, "2 heads of k must divide the 3 heads of q"),
        ({"q": Q[..., :4]}, ValueError, "same head size"),
        ({"k_pages": POOL[0]}, ValueError, r"k_pages must be \[pages, page size"),
        ({"k_pages": POOL[:, :3]}, ValueError, "page size, axis 1 of k_pages, must be a power of two"),
        ({"k_pages": POOL.astype(np.float16)}, TypeError, "k_pages must be float8_e4m3fn, float8_e5m2, or float32"),
        ({"k_pages": POOL.astype(jnp.float8_e5m2)}, TypeError, "must have one dtype"),
        ({"v_pages": POOL[:5]}, ValueError, "may differ only in their head size"),
        ({"v_pages": None}, ValueError, "value_size must say"),
        ({"v_pages": None, "value_size": 9}, ValueError, "value_size must be from 0 to 8"),
        ({"value_size": 4}, ValueError, "value_size is for v_pages=None"),
        ({"k_scale": ones(4)}, ValueError, r"k_scale must be a scalar or \[2\]"),
        ({"v_scale": 0}, ValueError, "v_scale must be positive"),
        ({"sinks": ones(2, 4)}, ValueError, r"sinks must be \[4\]"),
        ({"mask": masks.window(np.arange(3))}, ValueError, r"a window's side must be a scalar or \[2\]"),
        ({"mask": ones(5, 12, dtype=bool)}, TypeError, "must go by position"),
        ({"mask": masks.causal() & masks.segments(np.arange(5))}, TypeError, "must go by position"),
    ],
)
def test_attention(changes, error, message):
    check_refused(lambda: attend(**changes), error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"new": Q}, ValueError, "new must have the heads and the head size of pages"),
        ({"new": Q[:, :2].astype(np.float16)}, TypeError, "convert new with astype"),
        ({"scale": np.nan}, ValueError, "scale must be positive and finite"),
    ],
)
def test_append(changes, error, message):
    check_refused(lambda: append(**changes), error, message)


@pytest.mark.parametrize("name", ["q", "v_pages", "sinks"])
def test_there_is_no_gradient(name):
    x = {"q": Q, "v_pages": POOL, "sinks": ones(4)}[name]
    check_refused(lambda: jax.grad(lambda x: attend(**{name: x}).sum())(x), NotImplementedError, "is for inference")
    check_refused(lambda: jax.jvp(lambda x: attend(**{name: x}), (x,), (x,)), NotImplementedError, "is for inference")


@pytest.mark.thorough
def test_it_may_stand_in_a_function_that_is_differentiated_in_something_else():
    assert jax.grad(lambda x: x * attend(q=jax.lax.stop_gradient(x * Q)).sum())(1.0) == pytest.approx(4 * 4 * 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": [[0, 1, -1], [2, 3, 1]]}, r"rows 2 and 3 .* slot 0 of page 1, .*\[0, 1\] and .*\[1, 2\]"),
        ({"page_table": [[3, 3, -1], [0, 1, 2]], "q_starts": [0, 5, 5]}, "rows 0 and 4 .* slot 0 of page 3"),
        ({"page_table": [[0, 1, 2]] * 5, "kv_lengths": [0, 7, 0, 6, 7], "q_starts": None}, "rows 1 and 4 .* slot 2"),
    ],
    ids=["two sequences", "one sequence", "decoding"],
)
def test_two_new_tokens_for_one_slot(changes, message):
    check_refused(lambda: append(**changes), ValueError, message)
