"""What a backend implements for this family, and the choice of the module that does."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.logits import xla
from jbs.ops.logits.gradient_terms import Picks, Terms


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def logit_moments(self, logits: jax.Array, temperature: jax.Array, order: int) -> list[jax.Array]:
        """Each row's peak, then its sum of `exp(gap) * gap**n` for each n up to `order`. All are float32 `[..., 1]`."""

    def logit_gradient(self, logits: jax.Array, terms: Terms, picks: Picks) -> jax.Array:
        """`terms` plus `picks`, which have one batch shape, in the dtype of `logits`."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.logits import portable

    return portable
