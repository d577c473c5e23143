"""What a backend implements for this family, and the choice of the module that does."""

from typing import Any, Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.embedding import xla
from jbs.ops.embedding.problem import Arrays, Bags, Plan
from jbs.ops.embedding.sorted_entries import Entries


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def look_up(self, plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:
        """`[..., units, unit]`. The tables have one batch shape."""

    def weight_gradient(self, plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:
        """float32 `[..., N]`: for each index, its row times its bag's cotangent."""

    def dense_sums(self, entries: Entries, dtype: Any) -> Arrays:
        """The gradient of each table."""

    def sparse_sums(self, entries: Entries, capacity: int) -> jax.Array:
        """float32 `[..., capacity, width]`: the gradient of each row in `entries.touched`, with zeros in the rest."""

    def step(self, entries: Entries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:
        """The tables after a step of SGD or, with states, of row-wise Adagrad. All have the entries' batch shape."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.embedding import portable

    return portable
