"""Checks the temperature and the class indices, for the functions of logits and for the output layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.sparse import padding

# Within these limits, 1 / temperature is well inside the range of float32.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30


def temperature(value: Any, owner: str, shape: checks.Shape) -> Any:
    """Checks a temperature for the rows of the array `owner`, which has that shape."""
    # Only host values are checked, because reading a JAX array would wait for the device.
    is_on_host = isinstance(value, np.ndarray | np.generic | float | int)
    value = np.asarray(value) if is_on_host else checks.dense_array("temperature", value)
    checks.real("temperature", value.dtype)
    if not checks.broadcasts_to(value.shape, shape[:-1]):
        raise ValueError(
            f"temperature must be a scalar or broadcast to {shape[:-1]}, the rows of {owner} {shape}, "
            f"got shape {value.shape}"
        )
    if is_on_host:
        with np.errstate(over="ignore"):
            given, value = value, value.astype(np.float32)
        wrong = given[~_is_usable(value)]
        if wrong.size:
            raise ValueError(
                f"temperature must be positive, from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, got {wrong[0]}"
            )
    return value


def _is_usable(value: Any) -> Any:
    return (value >= _MIN_TEMPERATURE) & (value <= _MAX_TEMPERATURE)


def usable(value: jax.Array, rank: int) -> jax.Array:
    """A temperature as float32 `[..., 1]` with `rank` axes, and NaN where it is out of range."""
    value = padding.with_rank(value.astype(jnp.float32)[..., None], rank)
    return jnp.where(_is_usable(value), value, jnp.nan)


def classes(name: str, index: Any, vocabulary: int) -> jax.Array:
    """Checks integers that each name one of `vocabulary` classes or experts."""
    if isinstance(index, list | tuple):
        index = checks.as_array(name, index)
    if isinstance(index, np.ndarray | np.integer | int) and np.asarray(index).dtype in (np.int64, np.uint64):
        index = np.clip(index, -1, vocabulary).astype(np.int32)  # JAX would wrap it around, into range.
    index = checks.dense_array(name, index)
    checks.integral(name, index.dtype)
    return index
