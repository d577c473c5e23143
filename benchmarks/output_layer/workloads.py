"""The output layer of a model with Llama 3's vocabulary, in bfloat16. The logits have a deviation of 1."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.attention.workloads import PASSES
from benchmarks.harness.jobs import Job, sized

TOKENS, WIDTH, VOCABULARY = sized((16384, 2048, 128256), (256, 128, 1024))
LONG_TOKENS = 10 * TOKENS
IGNORED = -100

LOSSES = tuple(f"cross-entropy, {step}" for step in PASSES)
LOG_PROBS = f"log-probabilities and entropy, {PASSES[1]}"
LONG_LOG_PROBS = f"{LOG_PROBS}, 10 times the tokens"  # It is compiled, but not run.

# The forms of jbs. The default has a `[width, vocabulary]` weight, and a label for every token.
TIED, HALF, UNFUSED = "tied", "half of the labels ignored", "unfused"

QUACK, LIGER = "QuACK", "Liger"
# Each has a process of its own, so that they compile side by side. The last two are not what the libraries choose.
GUESTS = ("quack", "liger", "quack_with_cublas", "liger_for_hopper")
OPTIONAL_GUESTS = GUESTS[2:]

CHECKED = 32  # The references go through the tokens in this many chunks, and check the last token of each.
CHUNK = TOKENS // CHECKED


@functools.cache
def labels(ignores_half: bool = False) -> np.ndarray:
    rng = np.random.default_rng(0)
    drawn = rng.integers(VOCABULARY, size=TOKENS, dtype=np.int32)
    return np.where(rng.permutation(TOKENS) < TOKENS // 2, IGNORED, drawn) if ignores_half else drawn


def checked_classes() -> np.ndarray:
    """The labels of the checked tokens, and then as many classes that are no token's label."""
    unused = np.setdiff1d(np.arange(VOCABULARY, dtype=np.int32), labels())
    return np.concatenate([labels()[CHUNK - 1 :: CHUNK], unused[np.linspace(0, len(unused) - 1, CHECKED, dtype=int)]])


def checked_gradients(of_tokens: Any, of_classes: Any) -> Sequence[Any]:
    """Sets apart the classes that are no label, whose gradients come from the softmax alone and are far smaller."""
    return of_tokens, of_classes[:CHECKED], of_classes[CHECKED:]


def operations(work: str) -> int:
    """Those of the unfused form. A product that is computed again counts once."""
    return (2 if work == LOSSES[0] else 6) * TOKENS * WIDTH * VOCABULARY


JOBS = (Job("output_layer.with_jax.output_layer", 34, guest_gib=36),)
