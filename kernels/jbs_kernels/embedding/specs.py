"""What the embedding kernels know at compile time, and the facts that they read for each feature or table."""

import dataclasses
from typing import NamedTuple

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Cut:
    """The tile for tables of similar widths. A kernel has one branch for each."""

    rows: int
    columns: int
    vector: int  # divides each of the widths
    is_split: bool  # whether a width is over `columns`


class Facts(NamedTuple):
    """One row of the int32 table that a kernel is given, in the order in which `tables.facts_of` reads it."""

    first: int  # a feature's first job, or the number of a table's first row
    cut: int
    slot: int  # of the table among the kernel's arguments
    height: int
    width: int
    first_bag: int = 0
    bags: int = 0
    start: int = 0  # of the first bag's result, in units
    stride: int = 0  # to the next bag's


@dataclasses.dataclass(frozen=True)
class Lookups:
    """A batch of requests. A job is a tile of one feature's result."""

    cuts: tuple[Cut, ...]
    features: int
    progressions: tuple[tuple[int, ...], ...]  # for each of the `Facts`: its first value and its one step, or ()
    jobs: int  # for one request
    indices: int
    bags: int
    unit: int  # the elements that every bag's result begins at a multiple of
    units: int  # in the result of one request
    is_mean: bool
    is_swept: bool  # whether bags are summed lowest row first, which needs heights below 2**27
    group: int  # the size of an MX4 group, or 0 for floats
    has_tail: bool  # whether an MX4 table ends within a word
    table_count: int  # the batch size of the tables
    table_map: BatchMap
    index_map: BatchMap
    offset_map: BatchMap
    weight_map: BatchMap
    cotangent_map: BatchMap


@dataclasses.dataclass(frozen=True)
class Sums:
    """Sorted entries to sum by row. A part is one table in one matrix of the batch."""

    cuts: tuple[Cut, ...]
    tables: int
    parts: int
    rows: int  # in all the tables of one matrix
    entries: int
    unit: int  # the elements that an entry's source counts in
    width: int  # the greatest
    vector: int  # divides every width
    pitch: int  # from one partial sum to the next
    chunk: int  # the terms of a partial sum
    capacity: int  # the rows of one sparse gradient
