"""The batches that every library gets. Their pages lie in a random order."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job, sized

PAGES = (1, 16, 64, 128)
LONG = {page: f"long decoding, pages of {page}" for page in PAGES}
FLOAT8, RAGGED, APPEND = "long decoding, float8", "ragged decoding", "append"
PREFILL, CHUNKS, MIXED = "prefill", "chunked prefill", "chunked prefill with decoding"
MLA = {heads: f"MLA, {heads} heads" for heads in (16, 128)}
CONTIGUOUS = "contiguous"  # the form of jbs that calls `attention` on keys that are not paged


@dataclasses.dataclass(frozen=True)
class Workload:
    """Calls that share their queries, their pool and their page table."""

    calls: tuple[tuple[int, ...], ...]  # the `kv_lengths` of each
    counts: tuple[int, ...] | None = None  # of each sequence's new tokens, if any has more than one
    page: int = 16
    heads: int = 32
    key_heads: int = 8
    size: int = 128
    value_size: int | None = None  # of a shared latent
    cached: str = "bfloat16"

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(self.counts or [1] * len(self.calls[0]))], dtype=np.int32)

    @property
    def q_shape(self) -> tuple[int, int, int]:
        return int(self.starts[-1]), self.heads, self.size

    @functools.cached_property
    def table(self) -> np.ndarray:
        """Unused entries are 0."""
        needed = -(-np.max(self.calls, 0) // self.page)
        table = np.zeros((len(needed), needed.max()), np.int32)
        table[np.arange(needed.max()) < needed[:, None]] = np.random.default_rng(0).permutation(needed.sum())
        return table

    @property
    def slots_shape(self) -> tuple[int, int, int]:
        """That of a pool whose pages are joined."""
        return (int(self.table.max()) + 1) * self.page, self.key_heads, self.size

    @property
    def cached_entries(self) -> int:
        """Those that the calls must read."""
        return int(np.sum(self.calls)) * self.key_heads * self.size * (1 if self.value_size else 2)

    @property
    def operations(self) -> int:
        counts = np.diff(self.starts).astype(np.int64)
        pairs = (counts * np.array(self.calls) - counts * (counts - 1) // 2).sum()
        return 2 * int(pairs) * self.heads * (self.size + (self.value_size or self.size))

    @property
    def checked_rows(self) -> np.ndarray:
        """The middle and the last row of the first sequence, and the last row of all."""
        return np.array([self.starts[1] // 2, self.starts[1] - 1, self.starts[-1] - 1])

    def expected(self, q: Any, k: Any, v: Any, to_numpy: Callable[[Any], np.ndarray]) -> np.ndarray:
        """The last head of each call's `checked_rows`, given pools of `slots_shape`."""
        results = []
        for lengths in self.calls:
            for row, sequence in zip(self.checked_rows, (0, 0, len(lengths) - 1), strict=True):
                seen = np.arange(lengths[sequence] - self.starts[sequence + 1] + row + 1)
                slots = self.table[sequence, seen // self.page] * self.page + seen % self.page
                keys, values = to_numpy(k[slots, -1]), to_numpy(v[slots, -1])[:, : self.value_size]
                scores = keys @ to_numpy(q[row, -1]) * self.size**-0.5
                weights = np.exp(scores - scores.max())
                results.append(weights @ values / weights.sum())
        return np.reshape(results, (len(self.calls), 3, -1))


_LONG = (sized((131072,) * 8, (512,)),)
_RAGGED = tuple(np.random.default_rng(0).lognormal(7.3, 1, 128).clip(16, 16384).astype(int).tolist())[: sized(128, 2)]
_CHUNK = sized(2048, 32)
_ENDS = range(_CHUNK, 5 * _CHUNK, _CHUNK)

WORKLOADS = {
    **{name: Workload(_LONG, page=page) for page, name in LONG.items()},
    FLOAT8: Workload(_LONG, cached="float8_e4m3fn"),
    RAGGED: Workload((_RAGGED,)),
    PREFILL: Workload(((4 * _CHUNK,),), (4 * _CHUNK,)),
    CHUNKS: Workload(tuple((end,) for end in _ENDS), (_CHUNK,)),
    MIXED: Workload(tuple((end, *_RAGGED) for end in _ENDS), (_CHUNK, *[1] * len(_RAGGED))),
    **{
        name: Workload((sized((4096,) * 128, (64,)),), heads=heads, key_heads=1, size=576, value_size=512)
        for heads, name in MLA.items()
    },
}
# The workloads of a group take turns. FlashAttention-4 has neither float8 nor a shared latent on Hopper.
GROUPS = {"long": (*LONG.values(), FLOAT8), "mixed": (RAGGED, PREFILL, CHUNKS, MIXED), "MLA": tuple(MLA.values())}
FOR_FLASH = {"long": tuple(LONG.values())[1:], "mixed": GROUPS["mixed"]}

JOBS = (
    *(Job("paged.with_jax.group", 20, ((name,),), label=name, guest_gib=8 * (name in FOR_FLASH)) for name in GROUPS),
    Job("paged.with_jax.append", 8),
    *ceilings.JOBS,
)
