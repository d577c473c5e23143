"""The shapes of NSA, MoBA and DeepSeek's sparse attention, and of the scorers that choose their keys."""

import dataclasses

import numpy as np

from benchmarks.harness.jobs import Job, sized

NSA, MOBA, DEEPSEEK, LAYER = "NSA", "MoBA", "DeepSeek", "NSA layer"
FLA = "fla"
DENSE = "dense"  # the form of jbs that attends to every earlier key
LONG = (65536, 655360)
DECODING_BATCH = sized(64, 2)
TAIL = 32  # The gradients of this many last keys are checked. Only as many last tokens see them.


@dataclasses.dataclass(frozen=True)
class Workload:
    length: int
    heads: int
    key_heads: int
    count: int  # of the blocks that a token selects
    block: int
    size: int = 128
    value_size: int | None = None  # of a shared latent
    is_decoding: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def batch(self) -> int:
        return DECODING_BATCH if self.is_decoding else 1

    @property
    def positions(self) -> np.ndarray:
        """Those of the queries among the keys."""
        return np.arange(self.length - 1 if self.is_decoding else 0, self.length, dtype=np.int32)

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        """Those of q, k, v and the cotangent. A shared latent has no v."""
        queries = (self.batch, len(self.positions), self.heads)
        keys = (self.batch, self.length, self.key_heads, self.size)
        return [
            (*queries, self.size),
            keys,
            None if self.value_size else keys,
            (*queries, self.value_size or self.size),
        ]

    @property
    def checked_rows(self) -> np.ndarray:
        """Seven queries from all over the sequence, and then its tail."""
        if self.is_decoding:
            return np.array([0])
        return np.concatenate([np.arange(1, 8) * (self.length // 8 - 1), self.positions[-TAIL:]])


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The arguments of `jbs.top_keys`, beside the shapes in `work`."""

    work: Workload
    stride: int
    span: int
    per_query: str = ""  # the name of the argument that has a value for each query, if any does
    relu: bool = False
    first: int = 0
    local: int = 0

    @property
    def rows(self) -> int:
        return (self.work.length - self.span) // self.stride + 1


_LENGTH, _BLOCKS = sized(LONG[0], 512), sized(16, 4)
WORKLOADS = {
    NSA: Workload(_LENGTH, sized(64, 32), sized(4, 2), _BLOCKS, 64),
    MOBA: Workload(_LENGTH, sized(16, 2), sized(16, 2), sized(16, 3), 128),
    DEEPSEEK: Workload(sized(16384, 256), sized(128, 16), 1, sized(2048, 32), 1, size=576, value_size=512),
}
_INDEXER = dataclasses.replace(WORKLOADS[DEEPSEEK], heads=sized(64, 4), size=128, value_size=None)
SCORERS = {
    NSA: Scorer(WORKLOADS[NSA], 16, 32, "lse", first=1, local=2),
    MOBA: Scorer(WORKLOADS[MOBA], 128, 128, local=1),
    DEEPSEEK: Scorer(_INDEXER, 1, 1, "weights", relu=True),
}
DECODED = (NSA, DEEPSEEK)

JOBS = (
    Job("selected.with_jax.nsa", 12, guest_gib=18),  # Each process that compiles for fla has a CUDA context.
    Job("selected.with_jax.layer", 26),
    Job("selected.with_jax.moba", 8),
    Job("selected.with_jax.deepseek", 24),
    Job("selected.with_jax.top_keys", 6, tuple((name,) for name in SCORERS)),
    Job("selected.with_jax.decoding", 14, tuple((name,) for name in DECODED)),
    Job("selected.with_jax.long_sequence", 75, tuple((tokens,) for tokens in LONG)),
)
