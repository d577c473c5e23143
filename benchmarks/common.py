"""The workloads, timer and records that every benchmark process shares. NumPy only."""

import dataclasses
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SIZE = 8192
# Softmax and the copies take a batch, so that their data is several times the L2 cache.
BATCH = 16
PATTERNS = list(itertools.product((128, 64, 32), (0.1, 0.5)))  # block, density
TOLERANCE = 1e-2  # on the relative error of a bfloat16 result, in the Frobenius norm

# Which of a, b and the result are sparse.
PRODUCTS = {
    "sparse @ dense": (True, False, False),
    "dense @ sparse": (False, True, False),
    "dense @ dense -> sparse": (False, False, True),
    "sparse @ sparse -> sparse": (True, True, True),
}


@dataclasses.dataclass
class Record:
    """One checked timing. `amount` is the operations on stored blocks, or the bytes read and written."""

    library: str
    work: str
    seconds: float
    first_call: float
    error: float
    amount: float = 0
    block: int = 0
    density: float = 0
    temporaries: int = 0
    peak: int = 0  # the bytes of the arguments, results and temporaries together

    @property
    def rate(self) -> float:
        return self.amount / self.seconds

    def emit(self) -> None:
        """Hands the record to the parent process, unless the result was wrong."""
        if not self.error < TOLERANCE:
            raise AssertionError(f"wrong result: {self}")
        print(json.dumps(dataclasses.asdict(self)), flush=True)


def random_mask(block: int, density: float, seed: int = 0, size: int = SIZE) -> np.ndarray:
    """A block mask with exactly that density, placed uniformly."""
    cells = (size // block) ** 2
    return (np.random.default_rng(seed).permutation(cells) < round(density * cells)).reshape(size // block, -1)


def product_masks(work: str, block: int, density: float, size: int = SIZE) -> tuple[list[np.ndarray], int]:
    """The block masks of a, b and the result (full if dense), and the product's operations."""
    is_sparse = PRODUCTS[work]
    masks = [random_mask(block, density if flag else 1, 0, size) for flag in is_sparse]
    if all(is_sparse):
        masks[1] = random_mask(block, density, 1, size)
    pairs = masks[0].astype(float) @ masks[1].astype(float)
    if all(is_sparse):
        masks[2] = pairs > 0
    return masks, 2 * block**3 * int(pairs[masks[2]].sum())


def measure(call: Callable[[], Any], wait: Callable[[Any], Any], batches: int = 7) -> tuple[Any, float, float]:
    """The result, the median time of a call over batches of about 30 ms, and the first call's time."""

    def batch(calls: int) -> tuple[Any, float]:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(result := call())
        return result, (time.perf_counter() - start) / calls

    result, first = batch(1)
    calls = max(2, min(200, round(0.03 / min(batch(2)[1] for _ in range(batches // 2)))))
    batch(calls)  # lets the memory pool grow to hold a batch's results
    return result, statistics.median(batch(calls)[1] for _ in range(batches)), first
