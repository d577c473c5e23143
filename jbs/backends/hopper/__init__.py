"""The triton backend: Hopper's own kernels where they serve, and the portable kernels for everything else."""

from typing import Any

from jbs.backends import gpu
from jbs.backends.hopper.attention import attend, attention_gradients
from jbs.backends.hopper.products import linear, matmul
from jbs.backends.hopper.ragged import ragged_product, ragged_sums

__all__ = ["attend", "attention_gradients", "linear", "matmul", "ragged_product", "ragged_sums"]


def __getattr__(name: str) -> Any:
    """The routines that Hopper has no kernel of its own for."""
    if name not in gpu.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(gpu, name)
