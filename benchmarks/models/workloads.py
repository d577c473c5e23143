"""The experts that every library gets. NumPy only."""

import numpy as np

ROWS, EXPERTS, INNER, OUTER = 65_536, 64, 2048, 1024
# How many products each pass makes.
PASSES = {"forward": 1, "forward + backward": 3}
_SHARES = {"even": np.ones(EXPERTS), "skewed": 1 / np.random.default_rng(0).permutation(np.arange(1, EXPERTS + 1))}
# Each row picks its expert at random: all alike, or by Zipf's law, where the first takes a fifth of the rows.
GROUPS = {name: np.random.default_rng(0).multinomial(ROWS, x / x.sum()) for name, x in _SHARES.items()}
OPERATIONS = 2 * ROWS * INNER * OUTER

LINEAR = "SparseLinear, forward + backward"
TRANSFORMER = "transformer, training step"
TRANSFORMER_HEADS = (8, 16)


def name(groups: str, step: str) -> str:
    return f"ragged_dot, {groups}, {step}"
