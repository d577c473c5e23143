"""The requests that every library gets. NumPy only, so that each process can make them."""

import functools

import numpy as np

TABLES, ROWS, WIDTH, BATCH, BAG = 8, 1_000_000, 128, 16_384, 32
DISTRIBUTIONS = {"uniform": 1.0, "Zipf 1.15": 1.15}
LR, EPS = 0.1, 1e-8
FORWARD, STEP = "forward", "forward + step"

# The matrix that is packed and unpacked, and the dtypes that it is timed in.
MX4_SHAPE, MX4_DTYPES = (262_144, 4096), ("float32", "bfloat16")

# Other work, on uniform indices: the tables' widths, their dtype, and the length of a bag.
OTHERS = {
    "bfloat16": ((WIDTH,) * TABLES, "bfloat16", BAG),
    "widths 4 to 256": ((4, 16, 32, 64, 96, 128, 200, 256), "float32", BAG),
    "bags of 1": ((WIDTH,) * TABLES, "float32", 1),
}


@functools.cache
def indices(alpha: float, bag: int = BAG) -> np.ndarray:
    """`[TABLES, BATCH, bag]`. Zipf's ranks wrap around, differ within a bag, and lie anywhere in a table."""
    rng = np.random.default_rng(0)
    if alpha <= 1:
        return rng.integers(ROWS, size=(TABLES, BATCH, bag), dtype=np.int32)
    draws = (rng.zipf(alpha, size=(TABLES * BATCH, 4 * bag)) - 1) % ROWS
    ranks = np.array([list(dict.fromkeys(row.tolist()))[:bag] for row in draws]).reshape(TABLES, BATCH, bag)
    return np.stack([rng.permutation(ROWS).astype(np.int32)[own] for own in ranks])


def stacked(own: np.ndarray) -> np.ndarray:
    """The same rows in one table that holds all of them, which lets a peer make a single call."""
    return (own + ROWS * np.arange(TABLES, dtype=np.int32)[:, None, None]).reshape(TABLES * BATCH, -1)


def name(work: str, case: str) -> str:
    return f"embedding, {work}, {case}"
