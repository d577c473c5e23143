"""Extends the backend functions that move data to the dtypes that Triton lacks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core.operand import Operand

_NATIVE = {*checks.FLOATS, jnp.dtype("float64")} | {
    jnp.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)
}


def for_any_dtype(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Decorates a backend function so that it accepts every dtype.

    Complex numbers are moved as real and imaginary parts, and narrow dtypes are widened without loss. Keyword arguments
    are passed on unchanged.
    """

    @functools.wraps(fn)
    def extended(*operands: Operand, **options: Any) -> jax.Array:
        *inputs, out = operands
        dtype = out.data.dtype

        def run_converted(convert: Callable[[jax.Array], jax.Array]) -> jax.Array:
            converted = [dataclasses.replace(x, data=convert(x.data)) for x in inputs]
            result = jax.ShapeDtypeStruct(out.data.shape, converted[0].data.dtype)
            return fn(*converted, dataclasses.replace(out, data=result), **options)

        if dtype in _NATIVE:
            return fn(*operands, **options)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return jax.lax.complex(run_converted(jnp.real), run_converted(jnp.imag))
        if jnp.issubdtype(dtype, jnp.signedinteger):  # The maximum turns int8's sentinel into that of `dtype`.
            return jnp.maximum(run_converted(lambda data: data.astype(jnp.int8)), jnp.iinfo(dtype).min).astype(dtype)
        wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.uint8
        return run_converted(lambda data: data.astype(wide)).astype(dtype)

    return extended
