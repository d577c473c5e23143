"""The square matrices with random blocks that several families use."""

import itertools

import numpy as np

from benchmarks.harness.jobs import sized

SIZE = sized(8192, 512)
# Softmax and the copies take a batch, so that their data is several times the L2 cache.
BATCH = sized(16, 2)
PATTERNS = tuple(itertools.product((128, 64, 32), (0.1, 0.5)))  # the block size, and the share that is stored


def random_mask(block: int, density: float, seed: int = 0, size: int = SIZE) -> np.ndarray:
    """A block mask with exactly that density, placed uniformly."""
    cells = (size // block) ** 2
    return (np.random.default_rng(seed).permutation(cells) < round(density * cells)).reshape(size // block, -1)


def on_pattern(work: str, block: int, density: float) -> str:
    return f"{work}, {density:.0%} of the blocks of {block}"
