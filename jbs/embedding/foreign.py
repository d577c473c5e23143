"""Converts the arrays of a user's trace to the fields of requests. It raises an error if they are ambiguous."""

from collections.abc import Collection

import jax
import numpy as np

from jbs.embedding.request import Request
from jbs.io import host

type Fields = dict[str, np.ndarray]

# The arrays of one request, and the greatest rank that each may have.
_RANKS = {"indices": 1, "offsets": 1, "weights": 1, "batch_sizes": 1, "lengths": 2}
# The names that PyTorch and FBGEMM give the weights.
_WEIGHTS = ("weights", "per_sample_weights", "indice_weights")


def is_wanted(name: str, names: Collection[str]) -> bool:
    """Whether to read this array of a trace.

    If no array has a known name for weights, any that might be weights is read too, so that it can be reported.
    """
    if name in _RANKS or name in _WEIGHTS or (name == "values" and "indices" not in names):
        return True
    return (name == "values" or "weight" in name.lower()) and not set(names) & set(_WEIGHTS)


def requests_in(arrays: Fields, features: int | None, padding_index: int | None) -> list[Fields]:
    """Splits a trace into the fields of each request. Pass each of them through `with_offsets` afterwards."""
    fields = _renamed(arrays)
    indices = fields["indices"]
    if "indices" in arrays and indices.ndim > 1 and "offsets" not in fields:
        return [_from_padded(fields, features, padding_index)]
    if padding_index is not None:
        raise ValueError("padding_index is for [B, L] indices with no offsets, and it has no such array")
    if not fields.keys() & {"offsets", "lengths"}:
        raise ValueError(f"it must have [B, L] indices, or arrays named indices and offsets, but has {sorted(arrays)}")
    if indices.ndim != 2:
        return [fields]
    count, ranks = len(indices), _RANKS if "offsets" in fields else _RANKS | {"lengths": fields["lengths"].ndim - 1}
    stacked = {name: x for name, x in fields.items() if x.ndim == ranks[name] + 1}
    for name, x in stacked.items():
        if len(x) != count:
            raise ValueError(f"its indices have {count} rows, one a request, but its {name} have {len(x)}")
    shared = sum(x.nbytes for name, x in fields.items() if name not in stacked)
    host.require_room("its requests", count * (2048 + shared))
    return [fields | {name: x[index] for name, x in stacked.items()} for index in range(count)]


def _renamed(arrays: Fields) -> Fields:
    """Returns the arrays under the names of `Request`'s fields. TorchRec calls the indices `values`."""
    source = "indices" if "indices" in arrays else "values"
    if source not in arrays:
        raise ValueError(f"it must have an array named indices or values, but has {sorted(arrays) or 'none'}")
    fields = {name: arrays[name] for name in _RANKS if name in arrays} | {"indices": arrays[source]}
    weights = [name for name in _WEIGHTS if name in arrays]
    if len(weights) > 1:
        raise ValueError(f"it has both {weights[0]} and {weights[1]}: keep only the one that multiplies the rows")
    if weights:
        return fields | {"weights": arrays[weights[0]]}
    for name, x in arrays.items():
        if name != source and name not in _RANKS and x.size and x.shape == arrays[source].shape:
            raise ValueError(f"its {name} has an entry for each index: name it weights if it multiplies the rows")
    return fields


def _from_padded(fields: Fields, features: int | None, padding_index: int | None) -> Fields:
    """Converts padded indices: `[B, L]`, `[features, B, L]` or `[B, features, L]`."""
    indices, weights, lengths = fields["indices"], fields.get("weights"), fields.get("lengths")
    if padding_index is None and lengths is None and indices.shape[-1] > 1:
        is_ambiguous = indices.dtype.kind in "iu" and (indices >= 0).all() and (indices[..., -1] == 0).any()
        if is_ambiguous:
            raise ValueError(
                "some of its bags end in 0, which may be padding or the first row: "
                "give padding_index=0 for padding, or padding_index=-1 for the row"
            )
    if indices.ndim == 3:
        if indices.shape[:2].count(features) != 1:
            raise ValueError(
                f"its indices, of shape {indices.shape}, may be [features, B, L] or [B, features, L]: give features=, "
                "which must match just one of the first two axes, or save flat indices with offsets"
            )
        if len(indices) != features:
            indices, weights, lengths = jax.tree.map(lambda x: x.swapaxes(0, 1), (indices, weights, lengths))
    elif features not in (None, 1) and "batch_sizes" not in fields:
        raise ValueError(f"features is {features}, but its indices, of shape {indices.shape}, have no axis of features")
    pad = -1 if padding_index is None else padding_index
    request = Request.from_padded(checked_int32("indices", indices), weights, lengths=lengths, padding_index=pad)
    found = {name: np.asarray(x) for name, x in vars(request).items() if x is not None}
    return {name: x for name, x in fields.items() if name == "batch_sizes"} | found


def with_offsets(fields: Fields, features: int | None) -> Fields:
    """Replaces lengths by offsets, with the bags in feature-major order. 2-D lengths also set `features`."""
    if "lengths" not in fields:
        return fields
    fields, has_offsets = dict(fields), "offsets" in fields
    lengths = checked_int32("lengths", fields.pop("lengths"))
    if not has_offsets:
        fields["offsets"] = Request.from_lengths(fields["indices"], lengths.ravel()).offsets
    steps = np.diff(checked_int32("offsets", np.atleast_1d(fields["offsets"])))
    by_rows, by_columns = (np.array_equal(x.ravel(), steps) for x in (lengths, lengths.T))
    if not (by_rows or (by_columns and lengths.ndim == 2)):
        raise ValueError(f"its lengths, of shape {lengths.shape}, are not the steps between its offsets")
    if lengths.ndim != 2:
        return fields
    height, width = lengths.shape
    if features is None and by_rows and height > width:
        raise ValueError(
            f"its lengths, of shape {lengths.shape}, may be [features, B] or [B, features]: give features= to say which"
        )
    if by_rows and (features != width or height == width):  # [features, B]
        return fields | {"features": np.array(height)}
    if features == width and by_rows and min(height, width) > 1:  # [B, features], perhaps with the bags in that order
        if by_columns or not has_offsets:
            raise ValueError(
                f"its lengths, of shape {lengths.shape}, are [B, features], and nothing shows whether its indices run "
                "example by example or feature by feature. Save them feature by feature, with [features, B] lengths"
            )
        fields = _to_feature_major(fields, lengths)
    return fields | {"features": np.array(width)}


def _to_feature_major(fields: Fields, lengths: np.ndarray) -> Fields:
    """Reorders example-major bags, whose lengths are `[B, features]`, by feature. Padding stays at the end."""
    flat = Request.from_lengths(fields["indices"], lengths.ravel())
    height, width = lengths.shape
    feature_of = np.tile(np.arange(width), height).repeat(lengths.ravel())
    order = np.append(np.argsort(feature_of, stable=True), np.arange(len(feature_of), len(flat.indices)))
    # Weights of another shape stay as they are, for the request's own checks to refuse.
    moved = {name: x[order] for name, x in fields.items() if name in ("indices", "weights") and x.shape == order.shape}
    return (
        fields | moved | {"offsets": fields["offsets"][0] + np.cumulative_sum(lengths.T.ravel(), include_initial=True)}
    )


def checked_int32(name: str, x: np.ndarray) -> np.ndarray:
    """Converts integers to int32, and raises an error if any would not fit."""
    if x.dtype.kind not in "iu" and x.size:  # NumPy makes an empty list floating.
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    require_fit(name, x, (x < -(2**31)) | (x >= 2**31), "int32")
    return x.astype(np.int32)


def require_fit(name: str, x: np.ndarray, is_outside: np.ndarray, dtype: str) -> None:
    if is_outside.any():
        position = is_outside.argmax()
        raise ValueError(f"{name}[{position}] is {x.flat[position]}, which does not fit in {dtype}")
