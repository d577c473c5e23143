"""The scores and masks that every library gets."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.attention import workloads as attention
from benchmarks.attention.workloads import HEADS
from benchmarks.harness.jobs import Job, sized
from benchmarks.harness.results import PORTABLE

CAUSAL, DOCUMENTS, NEIGHBOURS = "causal", "documents", "13 x 13 window"
SOFT_CAP, ALIBI, TABLE, FORGETTING = "soft cap", "ALiBi", "learned table", "forgetting"
DROPOUT, BIAS = "dropout", "dense bias"
SCORE_MOD, FROM_MOD, POSITIONS, RANGES = "score_mod", "from_mod", "positions", "ranges"

CAP = 50.0
DROPOUT_RATE = 0.1
DISTANCES = sized(256, 16)  # that the learned table tells apart
SIDE, REACH = sized((128, 6), (16, 2))  # of the image, and of a token's window in each direction


def is_near(i: Any, j: Any) -> Any:
    return (abs(i // SIDE - j // SIDE) <= REACH) & (abs(i % SIDE - j % SIDE) <= REACH)


@dataclasses.dataclass(frozen=True)
class Workload(attention.Workload):
    forms: tuple[str, ...] = ("",)  # jbs's ways to do the work
    baseline: str = ""  # the workload whose default form this one's times are divided by
    learns: bool = False  # whether the backward pass includes the gradient of the array that the score reads

    def sees(self, on_device: Callable[[np.ndarray], Any]) -> Callable[[Any, Any], Any]:
        return {"neighbours": is_near, "all": lambda i, j: j >= 0}.get(self.kind) or super().sees(on_device)


def _causal(*forms: str, learns: bool = False) -> Workload:
    return Workload("causal", 2, sized(8192, 256), 128, forms=("", *forms), baseline=CAUSAL, learns=learns)


WORKLOADS = {
    CAUSAL: _causal(FROM_MOD, POSITIONS),
    DOCUMENTS: Workload("documents", 1, sized(32768, 256), 128, forms=("", RANGES), baseline=DOCUMENTS),
    SOFT_CAP: _causal(SCORE_MOD),
    ALIBI: _causal(SCORE_MOD),
    TABLE: _causal(learns=True),
    FORGETTING: _causal(learns=True),
    DROPOUT: _causal(),
    BIAS: Workload("all", sized(8, 2), sized(2048, 128), 64, forms=("", PORTABLE)),
    NEIGHBOURS: Workload("neighbours", 1, SIDE**2, 128),
}


def captured(name: str) -> np.ndarray | None:
    """The array that a workload's score reads, unless that is the dense bias."""
    work, rng = WORKLOADS[name], np.random.default_rng(0)
    if name == ALIBI:
        return 2 ** -np.linspace(0.5, 8, HEADS, dtype=np.float32)
    if name == TABLE:
        return rng.standard_normal((HEADS, DISTANCES), np.float32)
    if name == FORGETTING:
        log_gates = -np.logaddexp(0, -rng.normal(4, 1, (work.batch, HEADS, work.length)))
        return log_gates.cumsum(-1).astype(np.float32)
    return None


def score_mod(name: str, library: ModuleType, array: Any) -> Callable[..., Any]:
    """A workload's score function, where `library` is `jax.numpy` or `torch`."""
    return {
        SOFT_CAP: lambda x, b, h, i, j: CAP * library.tanh(x / CAP),
        ALIBI: lambda x, b, h, i, j: x - array[h] * (i - j),
        TABLE: lambda x, b, h, i, j: x + array[h, library.clip(i - j, 0, DISTANCES - 1)],
        FORGETTING: lambda x, b, h, i, j: x + array[b, h, i] - array[b, h, j],
        BIAS: lambda x, b, h, i, j: x + array[0, h, i, j],
    }.get(name, lambda x, b, h, i, j: x)


def _job(function: str, name: str, gib: float, **options: Any) -> Job:
    return Job(f"programmable.{function}", gib, ((name,),), label=name, **options)


# A job has two or three kernels, so Inductor's pool of compilers would only take cores from the other jobs.
_NO_POOL = (("TORCHINDUCTOR_COMPILE_THREADS", "1"),)

# Those that compile for longest start first. `--match jbs` leaves out the peers.
JOBS = (
    Job("programmable.with_torch.flash_attention", 3),
    _job("with_torch.flex", NEIGHBOURS, 8, environment=_NO_POOL),  # `create_block_mask` makes the mask dense.
    *(_job("with_torch.flex", name, 3, environment=_NO_POOL) for name in (SOFT_CAP, ALIBI, TABLE)),
    *(_job("with_jax.tokamax", tiles, 4) for tiles in ("tuned", "default")),
    *(_job("with_jax.time_jbs", name, 6 if name == DOCUMENTS else 4) for name in WORKLOADS),
    Job("programmable.with_jax.cudnn", 6),
)
