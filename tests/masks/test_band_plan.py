"""What the fused backward kernel of attention needs of a plan."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jbs.masks.plan import build
from jbs.masks.rule import Rule, Term


@settings(max_examples=100)
@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 700), st.integers(0, 700))
def test_the_plan_of_a_band_has_no_empty_tile(queries, keys, left, right):
    """The warps of Hopper's fused backward kernel count on this to know their turns, and would otherwise hang."""
    low, high = min(keys - queries, 0) - left, max(keys - queries, 0) + right
    plan = build(Rule((queries, keys), (Term(low, high),)), (128, 64), transposed=True)
    visible = np.triu(np.tri(queries, keys, high, dtype=bool), low)
    assert plan.tile_list is None
    for row, (ends, shifts) in enumerate(zip(plan.ends.T, plan.shifts.T, strict=True)):
        tiles = np.arange(ends[-1]) + shifts.repeat(np.diff(ends, prepend=0))
        assert sorted(tiles) == sorted(set(np.nonzero(visible[:, 128 * row : 128 * (row + 1)])[0] // 64))
