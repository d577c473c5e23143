"""Samples bags from Zipf's law without replacement, and without building a probability table over all the rows."""

import numpy as np


def distinct_ranks(rng: np.random.Generator, lengths: np.ndarray, rows: int, alpha: float) -> np.ndarray:
    """Returns the bags' ranks, concatenated. A bag has the first distinct draws of `(zipf(alpha) - 1) % rows`.

    No length may exceed `rows`. Once a bag holds every rank below some floor, it draws only from that floor upwards.
    This changes no probability, and stops a steep distribution from drawing the same few ranks for ever.
    """
    result, starts = np.empty(lengths.sum(), np.int64), np.cumsum(lengths) - lengths
    bags = np.flatnonzero(lengths)
    floors, pending = np.zeros(len(lengths), np.int64), np.empty(0, np.int64)  # A key is `bag * rows + rank`.
    while bags.size:
        bag_ids = bags.repeat(2 * lengths[bags])
        ranks, is_accepted = _draw(rng, floors[bag_ids] + 1.0, rows, alpha)
        keys = np.concatenate([pending, (bag_ids * rows + ranks)[is_accepted]])
        keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
        keys = keys[np.argsort(keys // rows, kind="stable")]
        bag_ids, positions = _bags_and_positions(keys, rows)
        is_kept = positions < lengths[bag_ids]
        result[(starts[bag_ids] + positions)[is_kept]] = keys[is_kept] % rows

        is_short = np.bincount(bag_ids, minlength=len(lengths)) < lengths
        bags, pending = bags[is_short[bags]], keys[is_short[bag_ids]]
        sorted_keys = np.sort(pending)
        bag_ids, positions = _bags_and_positions(sorted_keys, rows)
        floors = np.bincount(bag_ids[sorted_keys % rows == positions], minlength=len(lengths))
    return result


def _bags_and_positions(keys: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each key's bag and its position within that bag. The keys must be sorted by bag."""
    bag_ids = keys // rows
    return bag_ids, np.arange(len(keys)) - np.searchsorted(bag_ids, bag_ids)


def _draw(rng: np.random.Generator, least: np.ndarray, rows: int, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Proposes Zipf values of at least `least`, and returns their ranks and a mask of those to accept.

    This is rejection sampling, and the proposal is the floor of a Pareto variable.
    """

    def excess(k: np.ndarray) -> np.ndarray:
        """The ratio of the proposal's probability to Zipf's, up to a constant factor. It increases with `k`."""
        return -k * np.expm1((1 - alpha) * np.log1p(1 / k))

    # Past this, a float has too few digits to take a remainder. The remainder is nearly uniform there, so it is drawn.
    limit = 2.0**50
    values = np.floor(least * np.exp(np.minimum(rng.exponential(size=len(least)) / (alpha - 1), np.log(2 * limit))))
    ranks = np.where(values < limit, (values - 1) % rows, rng.integers(rows, size=len(least))).astype(np.int64)
    return ranks, rng.random(len(least)) * excess(values) <= excess(least)
