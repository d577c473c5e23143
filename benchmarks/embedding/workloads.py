"""The requests that every library gets."""

from typing import NamedTuple

import numpy as np

from benchmarks.harness.jobs import Job, sized

TABLES, WIDTH = 8, 128
ROWS, BATCH, BAG = sized((1_000_000, 16_384, 32), (500, 8, 4))
LR, EPS = 0.1, 1e-8
FORWARD, STEP = "forward", "forward + step"
MX4 = "MX4"


class Workload(NamedTuple):
    alpha: float = 1.0  # the exponent of Zipf's law, or 1 for uniform indices
    widths: tuple[int, ...] = (WIDTH,) * TABLES
    dtype: str = "float32"
    bag: int = BAG

    def indices(self) -> np.ndarray:
        """`[TABLES, BATCH, bag]`. Zipf's ranks wrap around, differ within a bag, and lie anywhere in a table."""
        rng, bag = np.random.default_rng(0), self.bag
        if self.alpha <= 1:
            return rng.integers(ROWS, size=(TABLES, BATCH, bag), dtype=np.int32)
        draws = (rng.zipf(self.alpha, size=(TABLES * BATCH, 4 * bag)) - 1) % ROWS
        ranks = np.array([list(dict.fromkeys(row.tolist()))[:bag] for row in draws]).reshape(TABLES, BATCH, bag)
        return np.stack([rng.permutation(ROWS).astype(np.int32)[own] for own in ranks])


# PyTorch and MX4 tables are timed on these.
USUAL = {"uniform": Workload(), "Zipf 1.15": Workload(alpha=1.15)}
WORKLOADS = USUAL | {
    "bfloat16": Workload(dtype="bfloat16"),
    "widths 4 to 256": Workload(widths=(4, 16, 32, 64, 96, 128, 200, 256)),
    "bags of 1": Workload(bag=1),
}


def stacked(own: np.ndarray) -> np.ndarray:
    """The same rows in one table that holds all of them, which lets a peer make a single call."""
    return (own + ROWS * np.arange(TABLES, dtype=np.int32)[:, None, None]).reshape(TABLES * BATCH, -1)


JOBS = (
    *(
        Job("embedding.with_jax.workload", 30 if work.dtype == "bfloat16" else 44, ((name,),), label=name)
        for name, work in WORKLOADS.items()
    ),
    Job("embedding.with_torch.workload", 30, tuple((name,) for name in USUAL)),
)
