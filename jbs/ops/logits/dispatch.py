"""The backend interface for softmax statistics and their gradient, and the dispatch to an implementation."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.logits import xla
from jbs.ops.logits.gradient_terms import DenseTerms, SparseTerms


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def logit_moments(self, logits: jax.Array, temperature: jax.Array, order: int) -> list[jax.Array]:
        """Returns `row_max`, then each row's sum of `exp(shifted) * shifted**n` for each n from 0 to `order`.

        All are float32 `[..., 1]`, and `shifted` is `(logit - row_max) / temperature`.
        """

    def logit_gradient(self, logits: jax.Array, terms: DenseTerms, sparse: SparseTerms) -> jax.Array:
        """Returns the sum of the dense and sparse terms, in the dtype of `logits`. Both have the same batch shape."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.logits import portable

    return portable
