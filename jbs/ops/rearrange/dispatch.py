"""The function that a backend implements for rearrangements, and the choice of its module."""

from typing import Protocol

import jax

from jbs.core.backends import Backend
from jbs.core.operand import Operand, has_small_blocks
from jbs.launch import toolchain
from jbs.ops.rearrange import xla
from jbs.ops.rearrange.problem import Rearrangement


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def rearrange(self, source: Operand, out: Operand, *, problem: Rearrangement) -> jax.Array:
        """The blocks of `out`, read from `source` as `problem` says."""


def implementation(backend: Backend, *operands: Operand) -> Implementation:
    if backend == "xla" or has_small_blocks(*operands):
        return xla
    toolchain.load()
    from jbs.ops.rearrange import portable

    return portable
