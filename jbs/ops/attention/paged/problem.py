"""`PagedProblem`: the checked arguments of paged attention, in the form that every backend takes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.masks.intervals import Interval
from jbs.ops.attention.paged.sequences import Pool
from jbs.ops.attention.problem import Problem

FLOAT8 = (jnp.dtype("float8_e4m3fn"), jnp.dtype("float8_e5m2"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedProblem(Problem):
    """A problem whose rows are the packed tokens, and whose columns are the positions in each row's own sequence.

    The rows of `k` and `v` are the pool's slots, and `v` is None if the values are the keys' first channels. Each term
    of the rule has an interval, which ends within the sequence.
    """

    page_table: Any  # int32 [..., sequences, most pages]
    bounds: Any  # `Sequences.bounds`, as [..., 1, segments + 1]
    is_bad: Any  # int32 [..., 1, segments]
    value_scale: Any  # float32 [..., 1, 1], for each query head
    pool: Pool = dataclasses.field(metadata={"static": True})
    value_size: int = dataclasses.field(metadata={"static": True})

    @property
    def head_dim_v(self) -> int:
        return self.value_size

    @property
    def intervals(self) -> list[Interval]:
        return [term.interval for term in self.rule.terms if term.interval]

    @property
    def most_tokens(self) -> int:
        """The most new tokens that a sequence can have."""
        return 1 if self.bounds is None else self.shape[0]

    def most_tile_rows(self, block_m: int, rows_per_token: int, fewest: int, most: int) -> int:
        """How many tiles of `block_m` rows can be needed by the segments that have `fewest` to `most` tokens."""
        tokens = self.shape[0]
        segments = min(self.is_bad.shape[-1], tokens // fewest)
        each = -(-min(most, self.most_tokens) * rows_per_token // block_m)
        return min(segments * each, (tokens * rows_per_token + segments * (block_m - 1)) // block_m)
