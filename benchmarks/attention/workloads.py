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
DECODING, SHORT_DECODING = "decoding", "one query on 8,192 keys"
FLASH, CUDNN, TOKAMAX, FLEX, BLKSPRS = "FlashAttention-4", "cuDNN", "Tokamax", "FlexAttention", "blksprs"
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
    value_size: int = 0  # if it is not `size`

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def head_shapes(self) -> list[tuple[int, int]]:
        """The numbers and sizes of the heads of q, k, v and the cotangent."""
        values = self.value_size or self.size
        return [(self.heads, self.size), (self.key_heads, self.size), (self.key_heads, values), (self.heads, values)]

    @property
    def is_long(self) -> bool:
        """Whether its dense mask takes gigabytes to make."""
        return self.kind in ("window", "documents")

    @property
    def blocks(self) -> np.ndarray:
        """A tenth of the blocks, and the diagonal."""
        side = self.length // self.block
        return (np.random.default_rng(0).random((side, side)) < 0.1) | np.eye(side, dtype=bool)

    def sees(self, on_device: Callable[[np.ndarray], Any]) -> Callable[[Any, Any], Any]:
        """Whether query `i` sees key `j`, for the arrays of any library."""
        table = on_device(self.blocks if self.block else document_ids(self.length))
        return {
            "full": lambda i, j: i + j >= 0,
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
    "heads of 96": Workload("causal", 2, sized(8192, 128), 96),
    "heads of 192 and 128": Workload("causal", 1, sized(8192, 128), 192, value_size=128),
    "heads of 256": Workload("causal", 2, sized(8192, 128), 256, heads=sized(8, 2), key_heads=sized(4, 1)),
    "heads of 512": Workload("causal", 1, sized(8192, 128), 512, heads=sized(8, 2), key_heads=sized(8, 2)),
    "256 x 197 tokens": Workload("full", sized(256, 2), 197, 64, heads=sized(12, 2), key_heads=sized(12, 2)),
}


def document_ids(length: int, shuffle: int | None = None) -> np.ndarray:
    """Documents of 256 to 4,095 tokens. Each `shuffle` gives the same documents in another order."""
    shortest = sized(256, 8)
    sizes = np.random.default_rng(0).integers(shortest, 16 * shortest, length // shortest)
    sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[:length])
    sizes = sizes if shuffle is None else np.random.default_rng(shuffle).permutation(sizes)
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _flex_job(name: str) -> Job:
    gib = 24 if WORKLOADS[name].is_long else 4  # `create_block_mask` makes the mask dense.
    return Job("attention.with_torch.flex", gib, ((name,),), label=name)


def _job(name: str) -> Job:
    gib, guest_gib = (8, 4) if WORKLOADS[name].is_long else (5, 2)
    return Job("attention.with_jax.workload", gib, ((name,),), label=name, guest_gib=guest_gib)


_FOR_BLKSPRS = [name for name, x in WORKLOADS.items() if x.group == 1 and x.size in (64, 128) and x.kind != "full"]
JOBS = (
    Job("attention.with_torch.block_sparse", 8, tuple((name,) for name in _FOR_BLKSPRS)),  # It compiles for longest.
    *map(_job, WORKLOADS),
    *(_flex_job(name) for name, x in WORKLOADS.items() if x.size <= 256),
    Job("attention.with_jax.errors", 4),
    Job("attention.with_jax.short_decoding", 1),
    Job("attention.with_jax.decoding", 18),
    Job("attention.with_jax.long_context", 66, tuple((length,) for length in LONG)),
    *ceilings.JOBS,
)
