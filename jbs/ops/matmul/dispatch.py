"""The interface that each backend implements for SpMM, SDDMM and SpGEMM, and the choice of a backend's module."""

from types import ModuleType
from typing import Protocol

import jax
from jax.lax import Precision

from jbs.core.backends import Backend
from jbs.core.operand import Operand, goes_by_entries
from jbs.launch import toolchain
from jbs.ops.matmul import xla


class Implementation(Protocol):
    """The functions of `xla.py`, `portable.py`, `portable_csr.py` and `hopper.py`."""

    def matmul(self, a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
        """`a @ b`, in the form that `out` describes, summed over the batch axes that `out` lacks."""

    def linear(self, x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
        """`x @ weight + bias`, for a sparse weight and a dense result."""


def implementation(backend: Backend, *operands: Operand) -> Implementation:
    if backend == "xla":
        return xla
    toolchain.load()
    from jbs.ops.matmul import hopper, portable, portable_csr

    if goes_by_entries(*operands):
        return portable_csr
    return hopper if backend == "triton" else portable


def csr_kernels() -> ModuleType:
    """`portable_csr.py`, for what only the kernels for small blocks do."""
    toolchain.load()
    from jbs.ops.matmul import portable_csr

    return portable_csr
