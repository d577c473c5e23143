"""Argument checks that several functions share."""

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.mesh import empty_concrete_mesh
from jax._src.sharding_impls import _internal_use_concrete_mesh

type Shape = tuple[int, ...]
type Pair = tuple[int, int]

BLOCK_SIZES = tuple(1 << power for power in range(9))
# The shortest side of a tile on the tensor cores. A block with a shorter side is "small", and goes entry by entry.
MIN_TILE = 16
# Coordinates are int32, with room for the tile that overhangs the last row or column.
MAX_EXTENT = 2**31 - 2**16
FLOATS = (jnp.dtype("float32"), jnp.dtype("bfloat16"), jnp.dtype("float16"))


def is_traced(*values: Any) -> bool:
    """Whether any leaf of `values` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


@contextlib.contextmanager
def keeping_concrete(*values: Any, leaves_mesh: bool = False) -> Iterator[None]:
    """If `values` are concrete, JAX evaluates the code inside eagerly, even under `jit` or `shard_map`.

    It leaves the mesh if it is asked to, and always under `shard_map`, which cannot close over an array on an Explicit
    one. The public `jax.set_mesh` refuses to run inside a trace.
    """
    if is_traced(values):
        yield
    else:
        leaves_mesh |= bool(jax.sharding.get_abstract_mesh().manual_axes)
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
            _internal_use_concrete_mesh(empty_concrete_mesh) if leaves_mesh else contextlib.nullcontext(),
        ):
            yield


def _is_int(value: Any) -> bool:
    """Whether `value` is an integer. Every array has `__index__`, but only an integer scalar can use it."""
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.integer)
    return hasattr(value, "__index__") and not isinstance(value, bool)


def count(name: str, value: Any, limit: int = MAX_EXTENT) -> int:
    """Returns `value` as a Python int from 0 to `limit`."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python int, not a traced value")
    fixed_shape(name, (value,))
    if not _is_int(value):
        raise TypeError(f"{name} must be an int, got {value!r}")
    number = operator.index(value)
    if not 0 <= number <= limit:
        raise ValueError(f"{name} must be from 0 to {limit:,}, got {number}")
    return number


def axis_from_end(axis: Any, ndim: int) -> int:
    """Returns `axis`, which may count from either end of `ndim` axes, as a negative int."""
    if is_traced(axis) or not _is_int(axis):
        raise TypeError(f"axis must be a Python int, got {axis!r}")
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis must be from {-ndim} to {ndim - 1} for an array of {ndim} axes, got {axis}")
    return operator.index(axis) % ndim - ndim


def matrix_shape(shape: Any) -> Pair:
    """Returns `shape` as `(M, N)`."""
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"shape must be (M, N), without batch axes, got {shape!r}")
    return count("shape[0]", shape[0]), count("shape[1]", shape[1])


def block_shape(block: Any) -> Pair:
    """Returns `block` as `(bm, bn)`."""
    sizes = tuple(block) if isinstance(block, tuple | list) else (block, block)
    if len(sizes) != 2 or any(count("block", size) not in BLOCK_SIZES for size in sizes):
        raise ValueError(f"block must be a power of two from 1 to 256, or a pair of them, got {block!r}")
    return int(sizes[0]), int(sizes[1])


def dense_array(name: str, value: Any, min_ndim: int = 0) -> jax.Array:
    """Returns `value` as a JAX array of at least `min_ndim` axes."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | complex | float | int) and not hasattr(
        value, "__jax_array__"
    ):
        raise TypeError(f"{name} must be a dense array, got {type(value).__name__}")
    array = jnp.asarray(value)
    fixed_shape(name, array.shape)
    if array.ndim < min_ndim:
        raise ValueError(f"{name} must have at least {min_ndim} axes, got shape {array.shape}")
    return array


def as_array(name: str, value: Any) -> Any:
    """An array, from an array, a number or a list. Host values stay in NumPy, so none is narrowed to 32 bits."""
    if isinstance(value, jax.Array):
        return value
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be a dense array, got {type(value).__name__}")
    try:
        return jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be a dense array, or a list that makes one: {error}") from error


def scalar(name: str, value: Any) -> Any:
    """Returns a finite Python float or, if `value` is traced, a float32 scalar."""
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be a real scalar, got {value!r}")
    array = as_array(name, value)
    if array.ndim or not is_real(array.dtype):
        raise TypeError(f"{name} must be a real scalar, got {array.dtype}{list(array.shape)}")
    if is_traced(array):
        return array.astype(jnp.float32)
    if not math.isfinite(array):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(array)


def softcap(value: Any) -> Any:
    """Returns None, or a `scalar` that is positive unless it is traced."""
    cap = None if value is None else scalar("softcap", value)
    if isinstance(cap, float) and cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {value}")
    return cap


def fixed_shape(name: str, shape: tuple[Any, ...]) -> None:
    """Refuses the symbolic sizes of `jax.export`."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError(
            f"jbs cannot take symbolic shapes, and {name} has {shape}. It chooses its kernels by shape, so export the "
            "function once for each shape, or pad the inputs to one"
        )


def features(name: str, value: Any, size: int) -> jax.Array:
    """Returns `value` as a `[..., size]` JAX array."""
    array = dense_array(name, value)
    if array.shape[-1:] != (size,):
        raise ValueError(f"{name} must be [..., {size}], got shape {array.shape}")
    return array


def floating(name: str, dtype: Any, *, or_float64: bool = False) -> None:
    """Requires a dtype that the kernels compute in."""
    if dtype not in FLOATS and not (or_float64 and dtype == np.float64):
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        advice = "compute with its real and imaginary parts apart" if is_complex else "convert it with astype"
        raise TypeError(f"{name} must be {'float64, ' * or_float64}float32, bfloat16 or float16, got {dtype}; {advice}")


def as_dtype(name: str, value: Any) -> np.dtype:
    try:
        return jnp.dtype(value)
    except TypeError:
        raise TypeError(f"{name} must be a dtype, got {value!r}") from None


def floats_of_one_dtype(**arrays: jax.Array) -> list[jax.Array]:
    """Requires the arrays to share a dtype that the kernels compute in. A weakly typed one is cast to the others'."""
    if strong := [x for x in arrays.values() if x.dtype in FLOATS and not jax.typeof(x).weak_type]:
        arrays = {name: unless_weak(x, strong[0]) if is_real(x.dtype) else x for name, x in arrays.items()}
    for name, x in arrays.items():
        floating(name, x.dtype)
    dtypes = [x.dtype.name for x in arrays.values()]
    if len(set(dtypes)) > 1:
        raise TypeError(f"{in_words(arrays)} must have one dtype, got {in_words(dtypes)}; use astype")
    return list(arrays.values())


def in_words(items: Iterable[str]) -> str:
    """Lists two or more items as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}"


def is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def real(name: str, dtype: Any, *, or_bool: bool = False) -> None:
    """Requires floats or integers of any width."""
    if not is_real(dtype) and not (or_bool and dtype == np.bool_):
        raise TypeError(f"{name} must be real numbers, got {dtype}")


def integral(name: str, dtype: Any) -> None:
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {dtype}")


def arithmetic(name: str, dtype: Any) -> None:
    """Requires a dtype that products and sums take, which is any but the floats and integers of under 16 and 8 bits."""
    is_numpy_number = np.dtype(dtype).kind in "biufc" and issubclass(np.dtype(dtype).type, np.number | np.bool_)
    if dtype not in FLOATS and not is_numpy_number:
        raise TypeError(
            f"{name} must hold booleans, integers of at least 8 bits, or real or complex floats of at least 16, "
            f"got {dtype}; convert it with astype"
        )


def unless_weak(x: jax.Array, other: jax.Array) -> jax.Array:
    """Casts `x` to the dtype of `other` if only `x` is weakly typed, as a Python scalar is."""
    return x.astype(other.dtype) if jax.typeof(x).weak_type and not jax.typeof(other).weak_type else x


def broadcast_batches(**batches: Shape) -> Shape:
    """Broadcasts named batch shapes together."""
    try:
        return jnp.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items())
        raise ValueError(f"batch shapes must broadcast together, but {listed}") from None


def adds_no_axis(name: str, batch: Shape, owner: str, owners: Shape) -> None:
    """Refuses an argument that has more batch axes than `owner`, the array that it belongs to.

    Broadcasting would otherwise pair each example with the data of all the others.
    """
    if len(batch) > len(owners):
        raise ValueError(
            f"{name} has batch shape {batch}, which would add an axis to the {owners} of {owner}. Drop any extra axis "
            f"of size 1 or, for one result for each entry of {name}, add that axis to {owner} or use vmap"
        )


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of `shape` broadcasts to exactly `target`."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
