"""The backend interface for MX4 quantisation, and the dispatch to an implementation."""

from typing import Any, Protocol

import jax

from jbs.core.backends import Backend
from jbs.launch import toolchain
from jbs.ops.quantize import xla


class Implementation(Protocol):
    """The functions of `xla.py` and `portable.py`."""

    def quantize(self, x: jax.Array, noise: jax.Array | None, group_size: int, rounding_bias: int) -> jax.Array:
        """Quantises `[..., N]` values to packed bytes.

        `rounding_bias` and a group's `noise` are added to the bits of its absolute maximum, to round its exponent.
        """

    def dequantize(self, packed: jax.Array, group_size: int, length: int, dtype: Any) -> jax.Array:
        """Dequantises packed bytes to rows of `length` elements."""


def implementation(backend: Backend) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.quantize import portable

    return portable
