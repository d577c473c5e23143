"""The arguments that all attention kernels share: `Inputs` at run time, and a `Call` at compile time.

A number picks one batch entry and query head, and each array's `BatchMap` turns it into a matrix of
that array. In `Inputs` an absent array is `()`. In a `Call` its map is None. jax-triton passes only
plain tuples, so each kernel puts the names back.
"""

import dataclasses
from typing import Any, NamedTuple

from jbs_kernels.common.specs import BatchMap, Matrix


class TermInputs(NamedTuple):
    bounds: Any  # int32 [4]: the least and greatest column - row, and the ends of the rows and the columns
    flags: Any  # of the rows and of the columns
    ids: Any  # pairs, for the rows and the columns
    layouts: Any  # each one's (starts, columns)
    bitmaps: Any  # each one's (slots, words)


class Inputs(NamedTuple):
    q: Any  # like k, v and g, a pointer, or a pair of a pointer and a TMA descriptor
    k: Any
    v: Any
    g: Any  # the output's cotangent
    statistics: Any  # float32 [T] each: the lse, mean and residue of `Statistics` and, if plain, the lse in base 2
    records: Any  # int32 [lines, 2, spans]: the ends and the shifts of a line's spans
    order: Any
    ranks: Any  # int32 [lines]: the lines, longest first
    terms: Any
    scale: Any
    softcap: Any
    slopes: Any
    sinks: Any
    offset: Any
    bias: Any
    bias_lines: Any
    logits: Any
    distances: Any  # pairs of int32 [2, tokens]: positions, and whether they are valid
    seeds: Any
    overflow: Any  # a flag for each matrix of the result


@dataclasses.dataclass(frozen=True)
class Heads:
    """An array of `[batch, length, heads, size]`."""

    length: int
    heads: int
    size: int
    batch_map: BatchMap
    head_map: BatchMap
    wide: bool  # whether offsets need 64 bits
    ragged: bool  # whether a tile can reach past the last token
    tf32: bool = False  # whether to round it to that
    tma: int = 0  # the tokens in a tile of its TMA descriptor, if it has one

    @property
    def padded(self) -> int:
        """The width of a tile."""
        return max(1 << (self.size - 1).bit_length(), 16)


@dataclasses.dataclass(frozen=True)
class Side:
    """An array with a value for each query, or for each key."""

    length: int
    ragged: bool


@dataclasses.dataclass(frozen=True)
class Term:
    """The maps of a `TermInputs`."""

    bounded: tuple[bool, ...]  # which of the bounds apply
    bounds: BatchMap
    row_flags: BatchMap | None
    column_flags: BatchMap | None
    ids: tuple[tuple[BatchMap, BatchMap], ...]
    id_sides: tuple[Side, ...]  # of the rows and of the columns
    layouts: tuple[Matrix, ...]
    bitmaps: tuple[tuple[BatchMap, BatchMap, int], ...]  # with the number of slots


@dataclasses.dataclass(frozen=True)
class Distances:
    rows: BatchMap
    columns: BatchMap
    low: int
    high: int
    first: int  # of its columns among the logits


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How programs find their lines, and the tiles along them."""

    flipped: bool  # whether a line is a tile of keys, so that tiles of scores are [keys, queries]
    matrices: int  # of the result, counting packed heads as one
    lines: int
    members: int  # the numbers that are summed into one matrix
    shared: bool  # whether those have one plan
    records: BatchMap
    spans: int
    masked: int  # how many of the spans, the first, need masking
    order: BatchMap | None
    places: int  # the length of the order
    ranked: bool  # whether there are ranks, which have the map of the records

    @property
    def turns(self) -> int:
        """The members that one loop serves."""
        return self.members if self.shared else 1


@dataclasses.dataclass(frozen=True)
class Call:
    q: Heads
    k: Heads
    v: Heads
    g: Heads | None
    results: tuple[Heads, ...]  # the output, or the gradients of the line's own tokens
    group: int  # query heads for each key head
    numbers: int  # how many there are: batch entries times query heads
    statistics: tuple[BatchMap, ...]
    schedule: Schedule
    terms: tuple[Term, ...]
    plain: bool  # whether a score is a 16-bit product times a positive constant, which then joins the exponential's
    fixed_scale: float | None
    scale: BatchMap | None
    fixed_softcap: float | None
    softcap: BatchMap | None
    slopes: BatchMap | None
    sinks: BatchMap | None
    offset: BatchMap | None
    bias: Matrix | None
    logits: Matrix | None
    distances: tuple[Distances, ...]
    seeds: BatchMap | None
    dropout_threshold: int
    dropout_gain: float
    may_overflow: bool
    precision: str

    @property
    def guarded(self) -> bool:
        """Whether a line that gives NaN is done again with care. `walk` says why."""
        return self.plain or self.schedule.masked > 0

    @property
    def capped(self) -> bool:
        return self.fixed_softcap is not None or self.softcap is not None

    @property
    def own(self) -> tuple[Heads | None, Heads | None]:
        """The tokens that a line holds."""
        return (self.k, self.v) if self.schedule.flipped else (self.q, self.g)

    @property
    def other(self) -> tuple[Heads | None, Heads | None]:
        """The tokens that a line meets."""
        return (self.q, self.g) if self.schedule.flipped else (self.k, self.v)
