"""Reads `precision=` as `jnp.matmul` does."""

from typing import Any

import jax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

# Algorithms that ask for no more than one pass over operands of TF32's width.
_ONE_PASS = ("DEFAULT", "TF32_TF32_F32", "BF16_BF16_F32", "BF16_BF16_BF16", "F16_F16_F32", "F16_F16_F16")


def resolve_precision(precision: Any) -> Precision:
    """The level that is at least as exact as `precision` or, for None, as JAX's default setting."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or Precision.DEFAULT
    if isinstance(precision, DotAlgorithm):
        return Precision.HIGHEST
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return max(map(resolve_precision, precision), key=lambda level: level.value)
    name = precision.name if isinstance(precision, DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in DotAlgorithmPreset.__members__:
        return Precision.DEFAULT if name in _ONE_PASS else Precision.HIGHEST
    try:
        return Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or a jax.lax.Precision, got {precision!r}"
        ) from None
