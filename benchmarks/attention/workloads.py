"""The attention workloads that every library gets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job, sized

HEADS = sized(16, 2)
WINDOW = sized(1024, 64)  # keys, the query's own included
PASSES = ("forward", "forward + backward")
ANY_ORDER = "reproducible=False"
LONG = (2**15, 2**17, 2**20)
ERRORS = ("output", "dq", "dk", "dv")
DECODING = "decoding"
REFERENCE_ROWS = sized(2048, 128)  # The dense references take this many queries at a time, to save memory.


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str
    batch: int
    length: int
    size: int
    block: int = 0  # of a random pattern
    heads: int = HEADS
    key_heads: int = HEADS

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def head_counts(self) -> tuple[int, ...]:
        """Those of q, k, v and the cotangent."""
        return self.heads, self.key_heads, self.key_heads, self.heads

    @property
    def blocks(self) -> np.ndarray:
        """A tenth of the blocks, and the diagonal."""
        side = self.length // self.block
        return (np.random.default_rng(0).random((side, side)) < 0.1) | np.eye(side, dtype=bool)

    def sees(self, on_device: Callable[[np.ndarray], Any]) -> Callable[[Any, Any], Any]:
        """Whether query `i` sees key `j`, for the arrays of any library."""
        table = on_device(self.blocks if self.block else document_ids(self.length))
        return {
            "causal": lambda i, j: j <= i,
            "window": lambda i, j: (j <= i) & (i - j < WINDOW),
            "documents": lambda i, j: (j <= i) & (table[i] == table[j]),
            "random blocks": lambda i, j: table[i // self.block, j // self.block],
        }[self.kind]


WORKLOADS = {
    "causal": Workload("causal", 2, sized(8192, 256), 128),
    "causal 8 x 2,048": Workload("causal", sized(8, 2), sized(2048, 128), 128),
    "causal 32 over 8 heads": Workload("causal", 1, sized(8192, 256), 128, heads=sized(32, 4), key_heads=sized(8, 2)),
    "window": Workload("window", 1, sized(32768, 256), 128),
    "documents": Workload("documents", 1, sized(32768, 256), 128),
    "random blocks of 128": Workload("random blocks", 1, sized(16384, 256), 128, 128),
    "random blocks of 64": Workload("random blocks", 1, sized(16384, 256), 64, 64),
}


def document_ids(length: int, shuffle: int | None = None) -> np.ndarray:
    """Documents of 256 to 4,095 tokens. Each `shuffle` gives the same documents in another order."""
    shortest = sized(256, 8)
    sizes = np.random.default_rng(0).integers(shortest, 16 * shortest, length // shortest)
    sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[:length])
    sizes = sizes if shuffle is None else np.random.default_rng(shuffle).permutation(sizes)
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _flex_job(name: str) -> Job:
    gib = 24 if WORKLOADS[name].kind in ("window", "documents") else 4  # `create_block_mask` makes the mask dense.
    return Job("attention.with_torch.flex", gib, ((name,),), label=name)


JOBS = (
    # These two compile for longest, so they start first. blksprs has no grouped heads.
    Job("attention.with_torch.block_sparse", 8, tuple((name,) for name, x in WORKLOADS.items() if x.group == 1)),
    *map(_flex_job, reversed(WORKLOADS)),
    *(Job("attention.with_jax.workload", 8, ((name,),), label=name) for name in WORKLOADS),
    Job("attention.with_jax.errors", 4),
    Job("attention.with_jax.decoding", 18),
    Job("attention.with_jax.long_context", 66, tuple((length,) for length in LONG)),
    *ceilings.JOBS,
)
