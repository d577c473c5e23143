"""Draws bags from Zipf's law, without repeats within a bag, and without a table as long as the rows."""

import numpy as np


def distinct_ranks(rng: np.random.Generator, lengths: np.ndarray, rows: int, alpha: float) -> np.ndarray:
    """Bag after bag, the first distinct values among draws of `(zipf(alpha) - 1) % rows`.

    No length is over `rows`. A bag that has every rank below some floor draws only from there up. That changes no
    probability, and keeps a steep law from drawing the same few ranks for ever.
    """
    result, starts = np.empty(lengths.sum(), np.int64), np.cumsum(lengths) - lengths
    bags = np.flatnonzero(lengths)
    floors, held = np.zeros(len(lengths), np.int64), np.empty(0, np.int64)  # A value is held as `bag * rows + rank`.
    while bags.size:
        owners = bags.repeat(2 * lengths[bags])
        ranks, is_accepted = _draw(rng, floors[owners] + 1.0, rows, alpha)
        keys = np.concatenate([held, (owners * rows + ranks)[is_accepted]])
        keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
        keys = keys[np.argsort(keys // rows, kind="stable")]
        owners, places = _placed(keys, rows)
        is_kept = places < lengths[owners]
        result[(starts[owners] + places)[is_kept]] = keys[is_kept] % rows

        is_short = np.bincount(owners, minlength=len(lengths)) < lengths
        bags, held = bags[is_short[bags]], keys[is_short[owners]]
        rising = np.sort(held)
        owners, places = _placed(rising, rows)
        floors = np.bincount(owners[rising % rows == places], minlength=len(lengths))
    return result


def _placed(keys: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The bag of each key, and its place among that bag's. The bags are in order."""
    owners = keys // rows
    return owners, np.arange(len(keys)) - np.searchsorted(owners, owners)


def _draw(rng: np.random.Generator, least: np.ndarray, rows: int, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Ranks of values from `least` up, by rejection from the floor of a Pareto variable, and which to accept."""

    def excess(k: np.ndarray) -> np.ndarray:
        """The floor's probability over Zipf's, but for a constant. It rises with k."""
        return -k * np.expm1((1 - alpha) * np.log1p(1 / k))

    # Past this a float has too few digits for a remainder, which is by then as good as uniform.
    far = 2.0**50
    values = np.floor(least * np.exp(np.minimum(rng.exponential(size=len(least)) / (alpha - 1), np.log(2 * far))))
    ranks = np.where(values < far, (values - 1) % rows, rng.integers(rows, size=len(least))).astype(np.int64)
    return ranks, rng.random(len(least)) * excess(values) <= excess(least)
