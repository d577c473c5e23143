"""What a backend implements for this family, and the choice of the module that does."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.launch import toolchain
from jbs.ops.rearrange import xla
from jbs.ops.rearrange.problem import Rearrangement


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def rearrange(self, source: Operand, out: Operand, *, route: Rearrangement) -> jax.Array:
        """The blocks of `out`, read from `source` as `route` says."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.rearrange import portable

    return portable
