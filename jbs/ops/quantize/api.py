"""The public MX4 quantisation functions and array type, which `jbs.mx4` exports."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks
from jbs.core import backends
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import apply
from jbs.ops.quantize.operations import Dequantize, Quantize, row_bytes

# What each rounding mode adds to the float32 bits of a group's absolute maximum before the exponent is extracted.
# 0x3504F4 is the first mantissa above that of the square root of 2.
_ROUNDING_BIASES = {"even": 2**21 - 1, "nearest": 2**23 - 0x3504F4, "floor": 0, "ceil": 2**23 - 1, "stochastic": 0}
_MAX_GROUP = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MX4:
    """An array of shape `[..., length]`, quantised to MX4.

    It is a pytree, and `embedding_bag` and `Tables` accept it as a table.

    Attributes:
        packed: uint8 `[..., groups * (group_size / 2 + 1)]`. Each group is stored as its values, two to a byte,
            followed by one byte for its exponent.
        length: The size of the last axis before it was padded to whole groups.
        group_size: The number of values that share an exponent.

    Example:
        >>> jbs.mx4.MX4(jnp.zeros((5, 34), jnp.uint8), length=40)
        MX4(shape=(5, 40), group_size=32)
    """

    packed: jax.Array
    length: int = dataclasses.field(metadata={"static": True})
    group_size: int = dataclasses.field(default=32, metadata={"static": True})

    @property
    def shape(self) -> checks.Shape:
        """The shape of the array before it was quantised."""
        return (*self.packed.shape[:-1], self.length)

    def __repr__(self) -> str:
        what = f"shape={self.shape}" if hasattr(self.packed, "shape") else f"{self.packed!r}, length={self.length}"
        return f"MX4({what}, group_size={self.group_size})"


def quantize(x: ArrayLike, *, group_size: int = 32, rounding: str = "even", key: jax.Array | None = None) -> MX4:
    """Quantises `x` to MX4, in groups along its last axis. The result has no gradient.

    A group that contains NaN or an infinity dequantises to all NaN.

    Args:
        x: An array of float32, bfloat16 or float16.
        group_size: The number of values that share an exponent. It must be even.
        rounding: How a group's shared exponent is rounded: "even", "nearest", "floor", "ceil" or "stochastic". The
            values themselves always round half away from zero, and saturate.
        key: A random key, which "stochastic" rounding needs.

    Example:
        >>> q = jbs.mx4.quantize(jnp.array([6.0, -1.4, 0.3]))
        >>> print(q.packed.shape, jbs.mx4.dequantize(q))
        (17,) [ 6.  -1.5  0.5]
    """
    x = checks.dense_array("x", x, min_ndim=1)
    checks.floating("x", x.dtype)
    checks.count("x.shape[-1]", x.shape[-1])
    if not isinstance(rounding, str) or rounding not in _ROUNDING_BIASES:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, _ROUNDING_BIASES))}, got {rounding!r}")
    if rounding == "stochastic" and key is None:
        raise ValueError("rounding='stochastic' needs a key, such as jax.random.key(0)")
    operation = Quantize(backends.choice(), _checked_group_size(group_size), _ROUNDING_BIASES[rounding])
    return MX4(_quantize(operation, x, key if rounding == "stochastic" else None), x.shape[-1], operation.group_size)


def dequantize(q: MX4, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Dequantises `q` to an array of its original shape. `dtype` is float32, bfloat16 or float16.

    Example:
        >>> print(jbs.mx4.dequantize(jbs.mx4.quantize(jnp.array([[8.0, -6, 1]])), jnp.bfloat16))
        [[8 -6 1]]
    """
    q = checked("q", q)
    checks.floating("dtype", dtype := checks.as_dtype("dtype", dtype))
    return apply(Dequantize(backends.choice(), q.group_size, q.length, dtype), Vectors(q.packed))


def checked(name: str, q: Any) -> MX4:
    """Checks that `q` is an MX4 whose packed bytes match its `length` and `group_size`, and returns it."""
    if not isinstance(q, MX4):
        raise TypeError(f"{name} must be an MX4, from mx4.quantize or MX4(packed, length), got {type(q).__name__}")
    packed = checks.dense_array(f"{name}.packed", q.packed, min_ndim=1)
    if packed.dtype != jnp.uint8:
        raise TypeError(f"{name}.packed must be uint8, got {packed.dtype}")
    length, group_size = checks.count(f"{name}.length", q.length), _checked_group_size(q.group_size)
    if packed.shape[-1] != row_bytes(length, group_size):
        raise ValueError(
            f"{name}.packed must have rows of {row_bytes(length, group_size)} bytes, for {length} values in groups of "
            f"{group_size}, got shape {packed.shape}"
        )
    return MX4(packed, length, group_size)


def _checked_group_size(group_size: Any) -> int:
    size = checks.count("group_size", group_size, _MAX_GROUP)
    if size == 0 or size % 2:
        raise ValueError(f"group_size must be even and positive, as a byte holds two values, got {size}")
    return size


@functools.partial(jax.jit, static_argnums=0)
def _quantize(operation: Quantize, x: jax.Array, key: jax.Array | None) -> jax.Array:
    noise = Operand(None)
    if key is not None:
        bits = jax.random.bits(key, (*x.shape[:-1], -(-x.shape[-1] // operation.group_size)), jnp.uint32)
        noise = Vectors((bits >> 10).astype(jnp.int32))
    return apply(operation, Vectors(jax.lax.stop_gradient(x)), noise)
