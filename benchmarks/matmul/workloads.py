"""The products that every library gets."""

import numpy as np

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job
from benchmarks.harness.patterns import PATTERNS, SIZE, random_mask

# Which of a, b and the result are sparse.
PRODUCTS = {
    "sparse @ dense": (True, False, False),
    "dense @ sparse": (False, True, False),
    "dense @ dense -> sparse": (False, False, True),
    "sparse @ sparse -> sparse": (True, True, True),
}
BLOCKS = tuple(dict.fromkeys(block for block, _ in PATTERNS))


def steps_of(product: str) -> tuple[str, str]:
    """The names of a product and of its gradients."""
    return product, f"{product}, gradients"


def product_masks(product: str, block: int, density: float, size: int = SIZE) -> tuple[list[np.ndarray], int]:
    """The block masks of a, b and the result (full if dense), and the product's operations."""
    is_sparse = PRODUCTS[product]
    masks = [random_mask(block, density if flag else 1, 0, size) for flag in is_sparse]
    if all(is_sparse):
        masks[1] = random_mask(block, density, 1, size)
    pairs = masks[0].astype(float) @ masks[1].astype(float)
    if all(is_sparse):
        masks[2] = pairs > 0
    return masks, 2 * block**3 * int(pairs[masks[2]].sum())


def _jobs(target: str, gib: float) -> list[Job]:
    """One for each block size, whose kernels its cases share."""
    cases = [(product, *pattern) for pattern in PATTERNS for product in PRODUCTS]
    return [Job(target, gib, tuple(case for case in cases if case[1] == block), str(block)) for block in BLOCKS]


JOBS = (
    *_jobs("matmul.with_jax.products", 8),
    *_jobs("matmul.with_torch.products", 7),
    *ceilings.JOBS,
)
