"""The sort of the experts' assignments against NumPy's stable sort."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbs.core import backends
from jbs.core.operand import Vectors
from jbs.core.operation import apply
from jbs.ops.moe.sort import SortByExpert

NO_EXPERT = np.int32([-1, -(2**31), 2**31 - 1])


def sort(experts, count):
    return apply(SortByExpert(backends.choice(), count), Vectors(experts))


def check_sort(rng, shape, count, skew):
    """A tenth of the assignments name no expert. The greater `skew`, the more of the others go to the first."""
    experts = (rng.random(shape) ** skew * count).astype(np.int32)
    experts = np.where(rng.random(shape) < 0.1, rng.choice([*NO_EXPERT, np.int32(count)], shape), experts)
    keys = np.where((experts >= 0) & (experts < count), experts, count)
    order = np.argsort(keys, stable=True)
    bounds = np.apply_along_axis(lambda x: np.searchsorted(np.sort(x), np.arange(count + 1)), -1, keys)
    found = jax.jit(sort, static_argnums=1)(experts, count)
    for ours, expected in zip(found, (bounds, order, np.argsort(order)), strict=True):
        np.testing.assert_array_equal(ours, expected.astype(np.int32), strict=True)


@pytest.mark.quick(shape=(2, 3000))
@pytest.mark.interpret(shape=(2, 3000))
@pytest.mark.parametrize("skew", [1, 99])
@pytest.mark.parametrize(
    ("shape", "count"),
    [((1,), 1), ((2, 3, 33), 31), ((1024,), 32), ((1025,), 255), ((2, 3000), 256), ((5000,), 1023), ((99,), 1024)],
    ids=str,
)
def test_around_the_sizes_of_a_block_and_of_its_histogram(rng, shape, count, skew):
    check_sort(rng, shape, count, skew)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "count"), [(2**18, 128), (2**18, 1023), (2**20 - 1, 255), (2**21, 8), (2**21 + 1, 8)]
)
def test_the_longest_lists_of_the_kernels(rng, length, count):
    check_sort(rng, (length,), count, skew=3)


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(1, 5000), st.integers(1, 300), st.sampled_from([1, 9]))
def test_any_size(lists, length, count, skew):
    check_sort(np.random.default_rng(length), (lists, length), count, skew)
