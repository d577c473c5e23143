"""Generates seeded synthetic embedding requests, with the same controls as FBGEMM's generator."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.embedding import zipf
from jbs.embedding.request import Request
from jbs.io import host

# Estimates of NumPy's peak memory for each index or bag while it is drawn, and of the fixed overhead of a Request.
_WORKING_BYTES, _REQUEST_BYTES = 200, 2048


def generate_requests(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    *,
    alpha: float = 1.0,
    reuse: float = 0.0,
    weighted: bool = False,
    sigma_L: float | None = None,
    sigma_B: float | None = None,
    length_dist: str = "normal",
    batch_size_dist: str = "normal",
    num_ranks: int = 1,
    emulate_pruning: bool = False,
    seed: int = 0,
) -> list[Request]:
    """Generates `iters` random requests for `T` tables of `E` rows.

    All the requests have the same offsets, so they share one compiled shape.

    Args:
        iters: The number of requests.
        B: The batch size, which is the number of bags for each feature.
        T: The number of features.
        L: The length of a bag (the pooling factor).
        E: The number of rows in a table.
        alpha: If it is at most 1, indices are uniform. Otherwise they follow Zipf's law with this exponent, and the
            popular rows are scattered over the table. No row then repeats within a bag, so a bag's length is at most
            `E`.
        reuse: The fraction of each feature's indices that are copied from the previous request. With Zipf's law, whole
            bags are copied.
        weighted: Whether each index has a standard normal weight.
        sigma_L: If given, the bags' lengths vary as `length_dist` says.
        sigma_B: If given, the features' batch sizes vary as `batch_size_dist` says, and requests have `batch_sizes`.
        length_dist: "normal", with mean `L` and deviation `sigma_L`, or "uniform", from `L` to `sigma_L` inclusive.
        batch_size_dist: Like `length_dist`, for `B` and `sigma_B`.
        num_ranks: With `sigma_B`, a feature's batch size is the sum of this many draws, each at least 1.
        emulate_pruning: Whether to set some indices to -1, as pruning does: in each feature, one for every two bags.
        seed: The same arguments and seed give the same requests.

    Example:
        >>> first, second = jbs.embedding.generate_requests(2, B=4, T=3, L=5, E=1000, alpha=1.15)
        >>> first.indices.shape, first.offsets.shape
        ((60,), (13,))
    """
    names = {"iters": iters, "B": B, "T": T, "L": L, "E": E, "num_ranks": num_ranks}
    iters, B, T, L, E, num_ranks = (checks.count(name, value) for name, value in names.items())
    if 0 in (T, E, num_ranks):
        raise ValueError(f"T, E and num_ranks must be at least 1, got {T}, {E} and {num_ranks}")
    alpha, reuse = _checked_number("alpha", alpha, 0), _checked_number("reuse", reuse, 0, 1)
    if alpha > 1 and L > E:
        raise ValueError(f"with alpha above 1 no row repeats within a bag, so L must be at most E, got {L} and {E}")
    rng = np.random.default_rng(checks.count("seed", seed, 2**128))

    host.require_room("the batch sizes", T * (1 if sigma_B is None else num_ranks) * _WORKING_BYTES)
    drawn = _draw_sizes(
        rng, ("B", "batch_size_dist"), B, sigma_B, batch_size_dist, (T, 1 if sigma_B is None else num_ranks)
    )
    sizes = drawn[:, 0] if sigma_B is None else np.maximum(np.abs(drawn), 1).sum(1)
    bags = checks.count("the number of bags in a request", sizes.sum())
    host.require_room("the bags", bags * _WORKING_BYTES)
    lengths = _draw_sizes(rng, ("L", "length_dist"), L, sigma_L, length_dist, (bags,)).clip(0, E if alpha > 1 else None)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    count = checks.count("the number of indices in a request", offsets[-1])
    ends = np.cumsum(sizes)
    largest = int(np.diff(offsets[ends], prepend=0).max())
    host.require_room(
        "the requests", iters * (count * (20 if weighted else 12) + _REQUEST_BYTES) + largest * _WORKING_BYTES
    )

    indices = np.empty((iters, count), np.int32)
    for first, end in zip(ends - sizes, ends, strict=True):
        feature_indices = indices[:, offsets[first] : offsets[end]]
        _fill_indices(rng, feature_indices, lengths[first:end], E, alpha, reuse)
        for row in feature_indices if emulate_pruning else ():
            row[rng.choice(len(row), min((end - first) // 2, len(row)), replace=False)] = -1
    shared, batch_sizes = jnp.asarray(offsets, jnp.int32), None if sigma_B is None else tuple(sizes.tolist())

    def request(row: np.ndarray) -> Request:
        weights = jnp.asarray(rng.standard_normal(count, np.float32)) if weighted else None
        return Request(jnp.asarray(row), jnp.array(shared), weights, batch_sizes, features=T)

    return [request(row) for row in indices]


def _checked_number(name: str, value: Any, least: float, most: float = checks.MAX_EXTENT) -> float:
    if not isinstance(value, float | int | np.floating | np.integer):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, got {value}")
    return float(value)


def _draw_sizes(
    rng: np.random.Generator, names: tuple[str, str], base: int, sigma: Any, dist: Any, shape: checks.Shape
) -> np.ndarray:
    """Draws bag lengths or batch sizes. `names` has the caller's names for `base` and `dist`, for error messages."""
    if dist not in ("normal", "uniform"):
        raise ValueError(f"{names[1]} must be 'normal' or 'uniform', got {dist!r}")
    if sigma is None:
        return np.full(shape, base, np.int64)
    if dist == "normal":
        return rng.normal(base, _checked_number(f"sigma_{names[0]}", sigma, 0), shape).round().astype(np.int64)
    most = _checked_number(f"sigma_{names[0]}, the upper bound of a uniform {names[0]},", sigma, base)
    return rng.integers(base, math.floor(most), shape, endpoint=True)


def _fill_indices(
    rng: np.random.Generator, out: np.ndarray, lengths: np.ndarray, rows: int, alpha: float, reuse: float
) -> None:
    """Fills `out`, which is `[iters, sum of lengths]`, with one feature's indices."""
    if alpha > 1:
        for indices in out:
            indices[:] = zipf.distinct_ranks(rng, lengths, rows, alpha)
        ranks = np.unique(out)
        row_of_rank = rng.choice(rows, len(ranks), replace=False)
        for indices in out:
            indices[:] = row_of_rank[np.searchsorted(ranks, indices)]
    else:
        out[:] = rng.integers(rows, size=out.shape, dtype=np.int32)
    for before, indices in zip(out, out[1:] if reuse else (), strict=False):
        pieces = len(lengths) if alpha > 1 else len(indices)
        is_kept = rng.permutation(pieces) < round(pieces * reuse)
        np.copyto(indices, before, where=is_kept.repeat(lengths) if alpha > 1 else is_kept)
