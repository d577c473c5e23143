"""Request: the bags of one batch for every feature, as indices and offsets in CSR form."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.embedding.tables import checked_ints
from jbs.sparse.targets import as_int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """The bags of one batch, as an immutable pytree. Bag `b` holds `indices[offsets[b] : offsets[b + 1]]`.

    The bags are in feature-major order: all those of feature 0, then all those of feature 1, and so on.

    Attributes:
        indices: `[N]` row indices, each into its own feature's table. Those past `offsets[-1]` are padding, which must
            be all 0 or all negative.
        offsets: The start of every bag of every feature, followed by the end of the last bag.
        weights: None, or `[N]` floats that multiply the rows.
        batch_sizes: The number of bags of each feature, as Python ints, or None if all features have the same number.
        features: The number of features, if known. It is checked against the tables, and lets `load_requests` select
            features.

    Example:
        >>> request = jbs.embedding.Request(jnp.array([7, 2, 5]), jnp.array([0, 2, 2, 3]), batch_sizes=[2, 1])
        >>> request.batch_sizes, request.features
        ((2, 1), 2)
    """

    indices: Any
    offsets: Any
    weights: Any = None
    batch_sizes: Shape | None = dataclasses.field(default=None, metadata={"static": True})
    features: int | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        # The arrays are checked where they are used: here they may be axes, shardings or other stand-ins.
        fields = {"indices": _clip_to_int32(self.indices), "offsets": _clip_to_int32(self.offsets)}
        if self.features is not None:
            fields["features"] = checks.count("features", self.features)
        if self.batch_sizes is not None:
            sizes = fields["batch_sizes"] = checked_ints("batch_sizes", self.batch_sizes)
            if fields.setdefault("features", len(sizes)) != len(sizes):
                raise ValueError(f"features is {self.features}, but batch_sizes has {len(sizes)} entries")
        vars(self).update(fields)

    @classmethod
    def from_lengths(
        cls, indices: ArrayLike, lengths: ArrayLike, weights: ArrayLike | None = None, *, features: int | None = None
    ) -> Request:
        """A request from the length of each bag, as TorchRec keeps them. The arrays may be traced.

        Args:
            indices: `[N]`, feature by feature. TorchRec calls them `values`.
            lengths: `[features * B]` or `[features, B]` integers, which sum to at most `N`.
            weights: None, or `[N]` floats.
            features: The number of features. If `lengths` has two axes, it must match the first.

        Example:
            >>> jbs.embedding.Request.from_lengths(jnp.array([7, 2, 5]), jnp.array([2, 0, 1])).offsets.tolist()
            [0, 2, 2, 3]
        """
        lengths = _integers("lengths", lengths)
        if lengths.ndim not in (1, 2) or (lengths.ndim == 2 and features not in (None, len(lengths))):
            axis = "features" if features is None else features
            raise ValueError(f"lengths must be [{axis} * B] or [{axis}, B], got shape {lengths.shape}")
        count = _integers("indices", indices).shape[-1]
        if checks.is_traced(lengths):
            offsets: Any = jnp.cumulative_sum(jnp.clip(as_int32(lengths), 0, count).ravel(), include_initial=True)
        else:
            offsets = np.cumulative_sum(_checked_lengths(lengths, count).ravel(), dtype=np.int64, include_initial=True)
            if offsets[-1] > count:
                raise ValueError(f"lengths sum to {offsets[-1]}, but there are only {count} indices")
        request = cls(indices, offsets, weights, features=len(lengths) if lengths.ndim == 2 else features)
        check_padding(request)
        return request

    @classmethod
    def from_padded(
        cls,
        indices: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        padding_index: int = -1,
    ) -> Request:
        """A request from bags that are padded to one length. The arrays may be traced.

        Args:
            indices: `[B, L]` or `[features, B, L]`. A negative index is padding.
            weights: None, or floats of the same shape.
            lengths: `[B]` or `[features, B]`: how many of each bag's indices are real. By default, all.
            padding_index: Another index that marks padding, such as 0.

        Example:
            >>> request = jbs.embedding.Request.from_padded(jnp.array([[7, 2], [5, 0]]), padding_index=0)
            >>> request.indices.tolist(), request.offsets.tolist()
            ([7, 2, 5, -1], [0, 2, 4])
        """
        rows = _integers("indices", indices)
        if rows.ndim not in (2, 3):
            raise ValueError(f"indices must be [B, L] or [features, B, L], got shape {rows.shape}")
        if weights is not None and np.shape(weights) != rows.shape:
            raise ValueError(f"weights must have the shape of indices, {rows.shape}, got {np.shape(weights)}")
        if not isinstance(padding_index, int | np.integer):
            raise TypeError(f"padding_index must be an int, got {padding_index!r}")
        *bags, width = rows.shape
        xp = np if isinstance(rows, np.ndarray) and not checks.is_traced(lengths) else jnp
        rows = _clip_to_int32(rows.astype(np.int64)) if isinstance(rows, np.ndarray) else as_int32(rows)
        is_real = rows != padding_index
        if lengths is not None:
            lengths = _integers("lengths", lengths)
            if lengths.shape != tuple(bags):
                raise ValueError(f"lengths must have shape {tuple(bags)}, one for each bag, got {lengths.shape}")
            lengths = as_int32(lengths) if checks.is_traced(lengths) else _checked_lengths(lengths, width)
            is_real &= np.arange(width, dtype=np.int32).reshape((1,) * len(bags) + (width,)) < lengths[..., None]
        offsets = np.arange(math.prod(bags) + 1) * width
        flat = None if weights is None else _array("weights", weights).ravel()
        return cls(xp.where(is_real, rows, -1).ravel(), offsets, flat, features=bags[0] if len(bags) == 2 else None)


def _checked_lengths(lengths: Any, most: int) -> np.ndarray:
    """Checks that concrete lengths are from 0 to `most`, and returns them as int32."""
    host = np.asarray(lengths)
    if (wrong := host[(host < 0) | (host > most)]).size:
        raise ValueError(f"lengths must be from 0 to {most}, but holds {wrong[0]}")
    return host.astype(np.int32)


def _clip_to_int32(x: Any) -> Any:
    """Saturates 64-bit NumPy integers to int32. JAX would wrap them around, perhaps to a valid row."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        return np.clip(x, max(np.iinfo(x.dtype).min, -(2**31)), 2**31 - 1).astype(np.int32)
    return x


def _array(name: str, x: Any) -> Any:
    """Checks that `x` is an array with at least one axis. A NumPy array stays on the host."""
    x = x if isinstance(x, np.ndarray) else checks.dense_array(name, x)
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    checks.count(f"the length of {name}", x.shape[-1])
    return x


def _integers(name: str, x: Any) -> Any:
    x = _array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x


def checked(request: Any) -> Request:
    """Requires a Request whose arrays fit together. NumPy arrays stay on the host."""
    if not isinstance(request, Request):
        raise TypeError(f"request must be a Request, got {type(request).__name__}")
    indices, offsets = _integers("indices", request.indices), _integers("offsets", request.offsets)
    weights = None if request.weights is None else _array("weights", request.weights)
    if weights is not None:
        checks.floating("weights", jax.dtypes.canonicalize_dtype(weights.dtype))
    if weights is not None and weights.shape[-1] != indices.shape[-1]:
        raise ValueError(f"weights must have one entry for each index, got {weights.shape} for indices {indices.shape}")
    if offsets.shape[-1] == 0:
        raise ValueError("offsets must have one entry for each bag and one more, got none")
    request = dataclasses.replace(request, indices=indices, offsets=offsets, weights=weights)
    if request.features is not None:
        batch_sizes(request, request.features)
    return request


def check_padding(request: Request) -> None:
    """Raises an error if concrete indices after the last bag do not look like padding.

    By default PyTorch's offsets lack the final entry, so without this check they would silently lose the last bag.
    """
    arrays = request.indices, request.offsets
    if checks.is_traced(arrays) or not all(getattr(x, "is_fully_addressable", True) for x in arrays):
        return
    count = request.indices.shape[-1]
    ends = jax.device_get(request.offsets).max(-1, keepdims=True, initial=0)
    first = min(int(ends.min(initial=np.iinfo(ends.dtype).max)), count)
    if first == count:
        return
    rest, is_past = jax.device_get(request.indices)[..., first:], np.arange(first, count) >= ends
    is_lost = ((rest != 0) & is_past).any(-1) & ((rest >= 0) & is_past).any(-1)
    if is_lost.any():
        raise ValueError(
            f"the offsets end at {np.broadcast_to(ends[..., 0], is_lost.shape)[is_lost][0]}, but there are {count} "
            "indices. If offsets has only the start of each bag, as in PyTorch, append the number of indices. "
            "If the rest is padding, fill it with -1 or 0"
        )


def batch_sizes(request: Request, features: int) -> Shape:
    """The number of bags of each feature."""
    bags = request.offsets.shape[-1] - 1
    if request.features not in (None, features):
        name = "features" if request.batch_sizes is None else "the length of batch_sizes"
        raise ValueError(f"{name} is {request.features} in the request, but there are {features} features")
    if request.batch_sizes is None:
        if features == 0 or bags % features:
            raise ValueError(f"offsets must have features * B + 1 entries, got {bags + 1} for {features} features")
        return (bags // features,) * features
    if sum(request.batch_sizes) != bags:
        raise ValueError(
            f"offsets must have sum(batch_sizes) + 1 = {sum(request.batch_sizes) + 1} entries, got {bags + 1}"
        )
    return request.batch_sizes


def batch_shapes(request: Request) -> dict[str, Shape]:
    """The leading axes of each of its arrays."""
    arrays = {"indices": request.indices, "offsets": request.offsets, "weights": request.weights}
    return {name: x.shape[:-1] for name, x in arrays.items() if x is not None}
