"""Seeded synthetic requests, with the controls of FBGEMM's generator."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.embedding import zipf
from jbs.embedding.request import Request
from jbs.io import host

# About the peak of NumPy's memory for an index or a bag while it is drawn, and for a Request however small.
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
    """`iters` requests for `T` tables of `E` rows. All have the same offsets, and so share one compiled shape.

    Args:
        iters: The number of requests.
        B: The batch size.
        T: The number of features.
        L: The length of a bag.
        E: The number of rows in a table.
        alpha: Up to 1, indices are uniform. Above, they follow Zipf's law with that exponent, the popular rows lie
            anywhere in the table, and none is repeated within a bag, which is therefore at most `E` long.
        reuse: The share of each feature's indices that are those of the request before. With Zipf, in whole bags.
        weighted: Whether each index has a standard normal weight.
        sigma_L: Varies the bags' lengths.
        sigma_B: Varies the features' batch sizes, and gives the requests `batch_sizes`.
        length_dist: "normal", with mean `L` and deviation `sigma_L`, or "uniform", from `L` to `sigma_L` inclusive.
        batch_size_dist: The same for `B` and `sigma_B`.
        num_ranks: With `sigma_B`, a feature's batch size is the sum of this many draws, each at least 1.
        emulate_pruning: Sets one index for every two bags to -1, in each feature.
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
    alpha, reuse = _number("alpha", alpha, 0), _number("reuse", reuse, 0, 1)
    if alpha > 1 and L > E:
        raise ValueError(f"with alpha above 1 no row repeats within a bag, so L must be at most E, got {L} and {E}")
    rng = np.random.default_rng(checks.count("seed", seed, 2**128))

    host.require_room("the batch sizes", T * (1 if sigma_B is None else num_ranks) * _WORKING_BYTES)
    drawn = _drawn(rng, ("B", "batch_size_dist"), B, sigma_B, batch_size_dist, (T, 1 if sigma_B is None else num_ranks))
    sizes = drawn[:, 0] if sigma_B is None else np.maximum(np.abs(drawn), 1).sum(1)
    bags = checks.count("the number of bags in a request", sizes.sum())
    host.require_room("the bags", bags * _WORKING_BYTES)
    lengths = _drawn(rng, ("L", "length_dist"), L, sigma_L, length_dist, (bags,)).clip(0, E if alpha > 1 else None)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    count = checks.count("the number of indices in a request", offsets[-1])
    ends = np.cumsum(sizes)
    largest = int(np.diff(offsets[ends], prepend=0).max())
    host.require_room(
        "the requests", iters * (count * (20 if weighted else 12) + _REQUEST_BYTES) + largest * _WORKING_BYTES
    )

    indices = np.empty((iters, count), np.int32)
    for first, end in zip(ends - sizes, ends, strict=True):
        own = indices[:, offsets[first] : offsets[end]]
        _fill(rng, own, lengths[first:end], E, alpha, reuse)
        for row in own if emulate_pruning else ():
            row[rng.choice(len(row), min((end - first) // 2, len(row)), replace=False)] = -1
    shared, batch_sizes = jnp.asarray(offsets, jnp.int32), None if sigma_B is None else tuple(sizes.tolist())

    def request(row: np.ndarray) -> Request:
        weights = jnp.asarray(rng.standard_normal(count, np.float32)) if weighted else None
        return Request(jnp.asarray(row), jnp.array(shared), weights, batch_sizes, features=T)

    return [request(row) for row in indices]


def _number(name: str, value: Any, least: float, most: float = checks.MAX_EXTENT) -> float:
    if not isinstance(value, float | int | np.floating | np.integer):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, got {value}")
    return float(value)


def _drawn(
    rng: np.random.Generator, names: tuple[str, str], base: int, sigma: Any, dist: Any, shape: checks.Shape
) -> np.ndarray:
    """Lengths or batch sizes. `names` are those of `base` and `dist`."""
    if dist not in ("normal", "uniform"):
        raise ValueError(f"{names[1]} must be 'normal' or 'uniform', got {dist!r}")
    if sigma is None:
        return np.full(shape, base, np.int64)
    if dist == "normal":
        return rng.normal(base, _number(f"sigma_{names[0]}", sigma, 0), shape).round().astype(np.int64)
    most = _number(f"sigma_{names[0]}, the upper bound of a uniform {names[0]},", sigma, base)
    return rng.integers(base, math.floor(most), shape, endpoint=True)


def _fill(
    rng: np.random.Generator, out: np.ndarray, lengths: np.ndarray, rows: int, alpha: float, reuse: float
) -> None:
    """One feature's indices, `[iters, sum of lengths]`."""
    if alpha > 1:
        for indices in out:
            indices[:] = zipf.distinct_ranks(rng, lengths, rows, alpha)
        ranks = np.unique(out)
        places = rng.choice(rows, len(ranks), replace=False)
        for indices in out:
            indices[:] = places[np.searchsorted(ranks, indices)]
    else:
        out[:] = rng.integers(rows, size=out.shape, dtype=np.int32)
    for before, indices in zip(out, out[1:] if reuse else (), strict=False):
        pieces = len(lengths) if alpha > 1 else len(indices)
        is_kept = rng.permutation(pieces) < round(pieces * reuse)
        np.copyto(indices, before, where=is_kept.repeat(lengths) if alpha > 1 else is_kept)
