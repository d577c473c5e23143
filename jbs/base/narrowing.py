"""Narrows 64-bit values on the host as JAX would without x64, but refuses those that would not survive it."""

from collections.abc import Callable

import jax
import numpy as np

from jbs.base.checks import Shape


def jax_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that `jnp.asarray` gives such values: without x64, one of at most 32 bits."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def narrowed(name: str, values: np.ndarray, place_of: Callable[[int], Shape]) -> np.ndarray:
    """`values` in JAX's dtype for them. They may be rounded, but must not wrap around or become infinite.

    `place_of` turns a flat index into the place that an error names.
    """
    dtype = jax_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    if dtype.kind in "iu":
        lost = narrow != values
    else:
        lost = (np.isinf(narrow.real) & np.isfinite(values.real)) | (np.isinf(narrow.imag) & np.isfinite(values.imag))
    if lost.any():
        first = int(lost.argmax())
        raise ValueError(
            f"{name} holds {values.flat[first]} at {place_of(first)}, which does not fit {dtype}: "
            f"keep {values.dtype} with jax.enable_x64() or JAX_ENABLE_X64=1, or scale the matrix"
        )
    return narrow
