"""The experts that every library gets."""

import numpy as np

from benchmarks.harness.jobs import Job, sized

ROWS, EXPERTS, INNER, OUTER = sized((65_536, 64, 2048, 1024), (256, 4, 64, 32))
OPERATIONS = 2 * ROWS * INNER * OUTER
# How many products each pass makes.
PASSES = {"forward": 1, "forward + backward": 3}
_SHARES = {"even": np.ones(EXPERTS), "skewed": 1 / np.random.default_rng(0).permutation(np.arange(1, EXPERTS + 1))}
# Each row picks its expert at random: all alike, or by Zipf's law, where the first takes a fifth of the rows.
GROUPS = {name: np.random.default_rng(0).multinomial(ROWS, x / x.sum()) for name, x in _SHARES.items()}

_CASES = tuple((groups,) for groups in GROUPS)
JOBS = (
    Job("ragged_dot.with_jax.ours", 10, _CASES),
    Job("ragged_dot.with_torch.grouped_mm", 8, _CASES),
    Job("ragged_dot.with_jax.plain", 76, _CASES),  # Its temporaries alone take 32 GiB.
)
