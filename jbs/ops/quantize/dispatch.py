"""What a backend implements for this family, and the choice of the module that does."""

from typing import Any, Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.quantize import xla


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def quantize(self, x: jax.Array, noise: jax.Array | None, group_size: int, nudge: int) -> jax.Array:
        """Packs `[..., N]`. `nudge`, and a group's `noise`, are added to the bits of its greatest magnitude."""

    def dequantize(self, packed: jax.Array, group_size: int, length: int, dtype: Any) -> jax.Array:
        """Unpacks rows of `length` elements."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.quantize import portable

    return portable
