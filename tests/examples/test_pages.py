"""The example's page allocator."""

import pytest

from examples.serve.pages import PageAllocator

pytestmark = pytest.mark.once


def test_a_shared_page_is_free_when_its_last_user_has_gone():
    allocator = PageAllocator(4, page_size=2)
    first, _ = allocator.allocate([1, 2, 3, 4, 5], 6)
    second, shared = allocator.allocate([1, 2, 3, 4, 6], 6)
    assert (second[:2], shared) == (first[:2], 4)
    allocator.release(first)
    assert list(allocator.free) == first[2:]
    allocator.release(second)
    assert len(allocator.free) == 4


def test_equal_tokens_after_different_ones_are_not_shared():
    allocator = PageAllocator(9, page_size=2)
    allocator.allocate([1, 2, 3, 4, 5], 6)
    assert allocator.allocate([0, 2, 3, 4, 5], 6)[1] == 0
    assert allocator.allocate([3, 4, 5], 4)[1] == 0


def test_a_refusal_takes_nothing():
    allocator = PageAllocator(4, page_size=2)
    allocator.release(allocator.allocate([1, 2, 3, 4, 5], 6)[0])
    allocator.allocate([7], 2)
    # Three pages are free and two new ones are needed, but two of the three are the cached prefix.
    assert allocator.allocate([1, 2, 3, 4, 5], 8) is None
    assert len(allocator.free) == 3
    assert allocator.allocate([1, 2, 3, 4, 5], 6)[1] == 4


@pytest.mark.parametrize(("taken", "still_cached"), [(2, 4), (3, 2), (4, 0)])
def test_a_prefix_is_evicted_last_and_from_its_end(taken, still_cached):
    allocator = PageAllocator(4, page_size=2)
    allocator.release(allocator.allocate([1, 2, 3, 4, 5], 6)[0])
    allocator.release(allocator.allocate([9], 2 * taken)[0])
    assert allocator.allocate([1, 2, 3, 4, 5], 6)[1] == still_cached
