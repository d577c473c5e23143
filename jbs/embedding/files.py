"""Saves embedding requests, and loads them from jbs's own files or from users' traces."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.base.narrowing import jax_dtype
from jbs.embedding import archive, foreign, traces
from jbs.embedding.foreign import Fields, checked_int32, require_fit
from jbs.embedding.request import Request, batch_shapes, batch_sizes, check_padding, checked
from jbs.embedding.tables import checked_ints
from jbs.embedding.validation import check_offsets
from jbs.io import atomic, host
from jbs.io.files import checked_path


def save_requests(path: str | os.PathLike[str], requests: Iterable[Request]) -> None:
    """Writes requests to one file. An existing file at `path` is replaced atomically.

    Args:
        path: The file to write, as an `.npz` archive. No suffix is added.
        requests: They may differ in size. They must not be traced or have batch axes, and their offsets must be ones
            that `validate` accepts.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jbs.embedding.save_requests(f"{folder}/trace.npz", jbs.embedding.generate_requests(3, 4, 2, 5, 100))
        ...     len(jbs.embedding.load_requests(f"{folder}/trace.npz"))
        3
    """
    path = checked_path(path)
    if not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a list of Requests, got {type(requests).__name__}")
    fetched = []
    for index, request in enumerate(requests):
        host.require_concrete("save_requests", "requests", request)
        try:
            fetched.append(on_host(request))
            check_offsets(fetched[-1].offsets, len(fetched[-1].indices))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot save requests[{index}]: {error}") from None
    with atomic.replacing(path) as temporary:
        archive.write(temporary, fetched)


def load_requests(
    path: str | os.PathLike[str],
    *,
    tables: Sequence[int] | None = None,
    features: int | None = None,
    padding_index: int | None = None,
) -> list[Request]:
    """Loads requests onto the default device, from `save_requests`, a `Recorder`, or a trace of your own.

    A trace of your own is an `.npz` or a PyTorch `.pt` file, and may be gzipped. It holds either flat indices (named
    `indices` or `values`) with `offsets` or `lengths`, or only padded `[B, L]` `indices`. It may also hold
    `batch_sizes`, and `weights` or `per_sample_weights`.

    Args:
        path: The file to read.
        tables: The features to keep, in this order. By default, all are kept.
        features: The number of features in the file. If the file does not record it, it is needed to select `tables`,
            and to tell the feature axis from the batch axis.
        padding_index: The value that pads `[B, L]` indices, if that value is not negative.

    Raises:
        ValueError: If the file is damaged, inconsistent, ambiguous or of a later format, or a value exceeds 32 bits.
        ImportError: For a `.pt` file, if PyTorch is not installed.
        OSError: If it cannot be opened.

    Example:
        >>> import numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/mine.npz", indices=[5, 6, 7], offsets=[0, 1, 3])
        ...     (request,) = jbs.embedding.load_requests(f"{folder}/mine.npz", tables=[1], features=2)
        >>> request.indices.tolist(), request.offsets.tolist()
        ([6, 7], [0, 2])
    """
    path = checked_path(path)
    selected = None if tables is None else checked_ints("tables", tables)
    features = None if features is None else checks.count("features", features)
    where = ""
    try:
        arrays = traces.read(path, lambda name, names: archive.HEADER in names or foreign.is_wanted(name, names))
        is_ours, requests = archive.HEADER in arrays, []
        found = archive.read(arrays) if is_ours else foreign.requests_in(arrays, features, padding_index)
        for index, fields in enumerate(found):
            where = f"in request {index}, " if len(found) > 1 else ""
            request = _checked_request(foreign.with_offsets(fields, features), features)
            if not is_ours and "lengths" in fields:  # Lengths confirm where the bags end, so the rest is padding.
                request = _normalize_padding(request)
            elif not is_ours:
                check_padding(request)
            requests.append(request if selected is None else _select_features(request, selected))
        if selected is not None and len({len(fields["indices"]) for fields in found}) == 1:
            requests = _pad_to_longest(requests)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path!r}: {where}{error}") from None
    return jax.tree.map(jnp.asarray, requests)


def on_host(request: Any) -> Request:
    """Copies one concrete request to NumPy arrays, with int32 indices and offsets."""
    request = checked(request)
    require_unbatched(request)
    indices, offsets = (checked_int32(name, np.asarray(getattr(request, name))) for name in ("indices", "offsets"))
    weights = request.weights
    weights = None if weights is None else np.array(weights, jax_dtype(weights.dtype))
    return dataclasses.replace(request, indices=indices, offsets=offsets, weights=weights)


def require_unbatched(request: Request) -> None:
    """Requires a checked request to have no batch axes."""
    for name, batch in batch_shapes(request).items():
        if batch:
            raise ValueError(f"{name} must have one axis, got shape {getattr(request, name).shape}")


def _checked_request(fields: Fields, features: int | None) -> Request:
    for name in ("indices", "offsets"):
        if name not in fields:
            raise ValueError(f"its {name} are missing")
    weights = fields.get("weights")
    stated = {features, *([fields["features"].item()] if "features" in fields else [])}
    if len(stated - {None}) > 1:
        raise ValueError(f"features is {features}, but it has {(stated - {features}).pop()}")
    request = Request(
        checked_int32("indices", fields["indices"]),
        checked_int32("offsets", fields["offsets"]),
        None if weights is None else _checked_weights(weights),
        checked_ints("batch_sizes", fields["batch_sizes"]) if "batch_sizes" in fields else None,
        features=next(iter(stated - {None}), None),
    )
    require_unbatched(checked(request))
    check_offsets(request.offsets, len(request.indices))
    return request


def _normalize_padding(request: Request) -> Request:
    """Replaces the non-zero indices after the last bag by -1."""
    is_padding = np.arange(len(request.indices)) >= request.offsets[-1]
    return dataclasses.replace(request, indices=np.where(is_padding & (request.indices != 0), -1, request.indices))


def _checked_weights(x: np.ndarray) -> np.ndarray:
    if x.dtype in checks.FLOATS:
        return x
    if x.dtype.kind not in "fiu":
        raise TypeError(f"weights must hold real numbers, got {x.dtype}")
    with np.errstate(over="ignore"):
        narrow = x.astype(np.float32)
    require_fit("weights", x, np.isinf(narrow) & np.isfinite(x), "float32")
    return narrow


def _select_features(request: Request, selected: Shape) -> Request:
    if request.features is None:
        raise ValueError("it does not say how many features it has, so to pick tables give features= too")
    if max(selected) >= request.features:
        raise ValueError(f"tables has {max(selected)}, but there are only {request.features} features")
    sizes = batch_sizes(request, request.features)
    first_bags = np.cumsum((0, *sizes))
    feature_offsets = [request.offsets[first_bags[feature] : first_bags[feature + 1] + 1] for feature in selected]
    offsets = np.cumsum(np.concatenate([[0], *map(np.diff, feature_offsets)]))
    checks.count("the number of indices picked", offsets[-1])
    indices, weights = jax.tree.map(
        lambda x: np.concatenate([x[bounds[0] : bounds[-1]] for bounds in feature_offsets]),
        (request.indices, request.weights),
    )
    kept = None if request.batch_sizes is None else tuple(sizes[feature] for feature in selected)
    return Request(indices, offsets, weights, kept, features=len(selected))


def _pad_to_longest(requests: list[Request]) -> list[Request]:
    """Pads the requests to one number of indices, so that they still share a compiled shape."""
    length = max(len(request.indices) for request in requests)

    def pad(x: np.ndarray | None, fill: int) -> np.ndarray | None:
        return None if x is None else np.pad(x, (0, length - len(x)), constant_values=fill)

    return [dataclasses.replace(x, indices=pad(x.indices, -1), weights=pad(x.weights, 0)) for x in requests]
