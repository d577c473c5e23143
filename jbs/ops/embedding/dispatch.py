"""The backend interface for pooled lookups and their gradients, and the dispatch to an implementation."""

from typing import Any, Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.embedding import xla
from jbs.ops.embedding.problem import Arrays, Bags, Plan
from jbs.ops.embedding.sorted_entries import SortedEntries


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def pooled_lookup(self, plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:
        """Returns the sum or mean of each bag, as `[..., units, unit]`. All the tables have the same batch shape."""

    def weight_gradient(self, plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:
        """Returns float32 `[..., N]`: for each index, the dot product of its row with its bag's cotangent."""

    def dense_gradient(self, entries: SortedEntries, dtype: Any) -> Arrays:
        """Returns the dense gradient of each table."""

    def sparse_gradient(self, entries: SortedEntries, capacity: int) -> jax.Array:
        """Returns float32 `[..., capacity, width]`: the gradient of each of `entries.unique_rows`, then zeros."""

    def step(self, entries: SortedEntries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:
        """Returns the tables and states after a step of SGD or, if there are states, of row-wise Adagrad.

        All the arrays have the batch shape of `entries`.
        """


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.embedding import portable

    return portable
