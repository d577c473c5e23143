"""A SwiGLU layer of the size of Qwen3-30B-A3B's, in bfloat16. Only the router's matrix sets the routings apart."""

import statistics

import numpy as np

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job, sized

TOKENS, WIDTH, EXPERTS, HIDDEN, TOP_K = sized((32768, 2048, 128, 768, 8), (256, 128, 8, 64, 2))
DECODED_TOKENS = 64
ROUTINGS = EVEN, SKEWED = "even routing", "skewed routing"
DECODING = f"{DECODED_TOKENS} tokens, forward"
SONIC = "SonicMoE"

# A check takes one token from each of this many runs: the one whose last expert leads the next by most, so that no
# rounding can change its experts. Its cotangent is 0 at the other tokens. The cotangent that is timed is not.
CHECKED = sized(128, 16)


def work_of(routing: str, step: str, is_tuned: bool) -> str:
    """The job in which the peer autotunes times jbs again, so its works have names of their own."""
    return f"{routing}, {step}" + f", {SONIC} autotuned" * is_tuned


def router(routing: str) -> np.ndarray:
    """The `[width, experts]` matrix. The first feature of every token is 1, so the first row is a bias.

    With skewed routing, the expert of rank r gets a load in proportion to 1 / (r + 1). The busiest then has about 14
    times the mean load, and the idlest a fifth of it.
    """
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((WIDTH, EXPERTS), np.float32) * WIDTH**-0.5
    loads = 1 / (rng.permutation(EXPERTS) + 2)
    matrix[0] = [statistics.NormalDist().inv_cdf(x) for x in TOP_K * loads / loads.sum()] if routing == SKEWED else 0
    return matrix


def operations(has_backward: bool) -> int:
    return (18 if has_backward else 6) * TOKENS * TOP_K * WIDTH * HIDDEN


JOBS = (
    Job("moe.with_jax.training", 28, ((False,),), guest_gib=20),
    Job("moe.with_jax.decoding", 12),
    Job("moe.with_jax.training", 28, ((True,),), label="autotuned", guest_gib=36, is_optional=True),
    *ceilings.JOBS,
)
