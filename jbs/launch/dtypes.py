"""Extends the routines that move data to the dtypes that Triton lacks."""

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


def for_any_dtype(routine: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Moves complex numbers by parts, and narrow ones exactly widened. Keyword arguments are left alone."""

    @functools.wraps(routine)
    def extended(*operands: Operand, **options: Any) -> jax.Array:
        *inputs, out = operands
        dtype = out.data.dtype

        def through(convert: Callable[[jax.Array], jax.Array]) -> jax.Array:
            converted = [dataclasses.replace(x, data=convert(x.data)) for x in inputs]
            result = jax.ShapeDtypeStruct(out.data.shape, converted[0].data.dtype)
            return routine(*converted, dataclasses.replace(out, data=result), **options)

        if dtype in _NATIVE:
            return routine(*operands, **options)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return jax.lax.complex(through(jnp.real), through(jnp.imag))
        if jnp.issubdtype(dtype, jnp.signedinteger):  # The maximum turns int8's sentinel into that of `dtype`.
            return jnp.maximum(through(lambda data: data.astype(jnp.int8)), jnp.iinfo(dtype).min).astype(dtype)
        wide = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.uint8
        return through(lambda data: data.astype(wide)).astype(dtype)

    return extended
