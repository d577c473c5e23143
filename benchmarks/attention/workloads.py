"""The attention workloads that every process shares. NumPy only."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

HEADS = 16
WINDOW = 1024  # keys, the query's own included
PASSES = ("forward", "forward + backward")
ANY_ORDER = "forward + backward, `reproducible=False`"
LONG = (2**15, 2**17, 2**20)
ERRORS = ("output", "dq", "dk", "dv")


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: str
    batch: int
    length: int
    size: int
    block: int = 0  # of a random pattern
    heads: int = HEADS
    key_heads: int = HEADS
    variant: str = ""  # how it differs from the first workload of its kind

    @property
    def name(self) -> str:
        return f"{self.kind} of {self.block}" if self.block else f"{self.kind} {self.variant}".strip()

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


DOCUMENTS = Workload("documents", 1, 32768, 128)
WORKLOADS = [
    Workload("causal", 2, 8192, 128),
    Workload("causal", 8, 2048, 128, variant="8 x 2,048"),
    Workload("causal", 1, 8192, 128, heads=32, key_heads=8, variant="32 over 8 heads"),
    Workload("window", 1, 32768, 128),
    DOCUMENTS,
    Workload("random blocks", 1, 16384, 128, 128),
    Workload("random blocks", 1, 16384, 64, 64),
]


def document_ids(length: int, shuffle: int | None = None) -> np.ndarray:
    """Documents of 256 to 4,095 tokens. Each `shuffle` gives the same documents in another order."""
    sizes = np.random.default_rng(0).integers(256, 4096, length // 256)
    sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[:length])
    sizes = sizes if shuffle is None else np.random.default_rng(shuffle).permutation(sizes)
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
