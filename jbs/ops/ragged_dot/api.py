"""The public `ragged_dot`: a grouped GEMM, in which each group of rows has its own weights, as an expert does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks, sharding
from jbs.core import backends
from jbs.core.operand import Operand, Stack, Vectors
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.ops.ragged_dot.operations import RaggedDot
from jbs.sparse.targets import as_int32


def ragged_dot(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
) -> jax.Array:
    """Multiplies the first `group_sizes[0]` rows of `x` by `w[0]`, the next `group_sizes[1]` by `w[1]`, and so on.

    Rows in no group give 0 and have no gradient, whatever they hold. Batch axes broadcast, and products accumulate
    in float32.

    Args:
        x: `[..., M, K]`, in float32, bfloat16 or float16.
        w: `[..., G, K, N]`, in the same dtype.
        group_sizes: `[..., G]` integers. Concrete ones must not be negative or sum to more than `M`. If they are
            traced, a negative size counts as 0, and the groups stop at the last row.
        precision: For float32, as in `jnp.matmul`.
        preferred_element_type: The result's dtype. By default, that of the operands.
        group_offset: An integer, which may be traced, for a `w` that holds only some of the groups' matrices.
            `group_sizes` then has all the groups, and `w[0]` belongs to group `group_offset`. The rows of the groups
            that `w` lacks give 0.

    Returns:
        `[..., M, N]`.

    Example:
        >>> w = jnp.array([[[2.0]], [[5.0]], [[7.0]]])
        >>> jbs.ragged_dot(jnp.ones((4, 1)), w, jnp.array([2, 0, 1])).ravel()
        Array([2., 2., 7., 0.], dtype=float32)
    """
    x, w = checks.dense_array("x", x, min_ndim=2), checks.dense_array("w", w, min_ndim=3)
    x, w = checks.floats_of_one_dtype(x=x, w=w)
    if x.shape[-1] != w.shape[-2]:
        raise ValueError(f"x must be [..., M, K] and w [..., G, K, N], with one K, got shapes {x.shape} and {w.shape}")
    checks.count("the longest axis of x or w", max(*x.shape[-2:], *w.shape[-3:]))
    dtype = x.dtype
    if preferred_element_type is not None:
        dtype = checks.as_dtype("preferred_element_type", preferred_element_type)
        checks.floating("preferred_element_type", dtype)
    sizes = _checked_sizes(group_sizes, x.shape[-2], w.shape[-3] if group_offset is None else None)
    checks.broadcast_batches(x=x.shape[:-2], w=w.shape[:-3], group_sizes=sizes.shape[:-1])
    product = RaggedDot(backends.choice(), dtype, resolve_precision(precision))
    bounds = _bounds(sizes, x.shape[-2])
    if group_offset is not None:
        bounds = _bounds_from(bounds, _checked_offset(group_offset, sizes.shape[-1]), w.shape[-3])
    return apply(product, Operand(x), Stack(w), Vectors(bounds))


def _checked_offset(group_offset: Any, groups: int) -> jax.Array:
    if isinstance(group_offset, int | np.integer) and not isinstance(group_offset, bool):
        group_offset = np.int32(min(max(int(group_offset), -checks.MAX_EXTENT), groups))  # JAX would wrap it around.
    offset = checks.dense_array("group_offset", group_offset)
    if offset.ndim or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"group_offset must be an integer scalar, got {offset.dtype}{list(offset.shape)}")
    return jnp.minimum(as_int32(offset), groups)


@sharding.batched(1)
def _bounds_from(bounds: jax.Array, offset: jax.Array, groups: int) -> jax.Array:
    """The bounds of so many groups from `offset` on. Those that do not exist are empty."""
    return jnp.take(bounds, jnp.maximum(offset + jnp.arange(groups + 1, dtype=jnp.int32), 0), -1, mode="clip")


def _checked_sizes(group_sizes: Any, rows: int, groups: int | None) -> Any:
    sizes = checks.as_array("group_sizes", group_sizes)
    checks.integral("group_sizes", sizes.dtype)
    if sizes.ndim == 0 and groups is None:
        raise ValueError("group_sizes must be [..., groups], got a scalar")
    if groups is not None and sizes.shape[-1:] != (groups,):
        raise ValueError(f"group_sizes must be [..., {groups}], a size for each matrix of w, got shape {sizes.shape}")
    if not checks.is_traced(sizes):
        with checks.keeping_concrete():
            smallest, largest = sizes.min(initial=0), sizes.max(initial=0)
            if smallest < 0:
                raise ValueError(f"group_sizes must not be negative, but holds {smallest}")
            if int(largest) > rows or (_group_ends(sizes, rows) > rows).any():
                raise ValueError(f"group_sizes must sum to at most the {rows} rows of x, got {sizes}")
    return sizes


def _group_ends(sizes: Any, rows: int) -> Any:
    """The cumulative sum of the sizes in uint32. It may wrap around, but only after it has exceeded `rows`."""
    sizes = as_int32(sizes) if isinstance(sizes, jax.Array) else sizes.astype(np.int64)
    return sizes.clip(0, rows).cumsum(-1, dtype=np.uint32)


def _bounds(sizes: Any, rows: int) -> jax.Array:
    """The int32 `[..., G + 1]` group bounds. They start at 0, never decrease and never exceed `rows`."""
    ends = jnp.minimum(_group_ends(sizes, rows), rows).astype(jnp.int32)
    if sizes.shape[-1] * rows >= 2**32:
        ends = jax.lax.cummax(ends, ends.ndim - 1)
    return jnp.pad(ends, [(0, 0)] * (ends.ndim - 1) + [(1, 0)])
