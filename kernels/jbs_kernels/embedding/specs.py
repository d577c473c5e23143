"""The compile-time specs of the table-batched embedding kernels, and the metadata that they load at run time."""

import dataclasses
from typing import NamedTuple

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class TileShape:
    """The tile that serves tables of similar widths. A kernel is compiled with one branch for each shape."""

    block_m: int  # bags in a lookup, or segments in a segment sum
    block_d: int  # columns
    vector: int  # a common divisor of the tables' widths, which allows vectorised loads
    spans_tiles: bool  # whether some table is wider than `block_d`


class Metadata(NamedTuple):
    """One row of a kernel's int32 metadata array. It describes a feature in a lookup, or a table in a segment sum.

    Kernels read it as a plain tuple, so they depend on the order of these fields.
    """

    first: int  # a feature's first work index, or the global index of a table's first row
    tile_shape: int  # an index into the spec's `tile_shapes`
    slot: int  # the table's position among the kernel's table arguments
    height: int
    width: int
    first_bag: int = 0
    bags: int = 0
    out_start: int = 0  # where the first bag's result begins, in units (see `LookupSpec.unit`)
    out_stride: int = 0  # the units from one bag's result to the next


@dataclasses.dataclass(frozen=True)
class LookupSpec:
    """A pooled lookup for a batch of requests. A work item is one tile of one feature's result."""

    tile_shapes: tuple[TileShape, ...]
    features: int
    progressions: tuple[tuple[int, ...], ...]  # for each `Metadata` field: (first, step) if evenly spaced, or ()
    work_items: int  # in one request, as are `indices` and `bags`
    indices: int
    bags: int
    pieces: int  # that the indices can be cut into, or 0 if no bag can be long
    piece: int  # the indices in a piece of a long bag
    pitch: int  # the elements from the sum of one piece to the next
    batch_count: int
    unit: int  # a number of elements; every bag's result begins at a multiple of it
    units: int  # the size of one request's result
    is_mean: bool
    sorts_indices: bool  # whether a bag's indices are sorted 32 at a time, which needs heights below 2**27
    group_size: int  # the size of an MX4 group, or 0 for floats
    has_tail: bool  # whether an MX4 table ends partway through a 32-bit word
    table_batch_count: int  # the batch size of the tables
    table_map: BatchMap
    index_map: BatchMap
    offset_map: BatchMap
    weight_map: BatchMap
    cotangent_map: BatchMap


@dataclasses.dataclass(frozen=True)
class SegmentSumSpec:
    """A segment sum of gradient entries that are sorted by row.

    A batch-table index names one table in one element of the batch: it is `batch * tables + table`.
    """

    tile_shapes: tuple[TileShape, ...]
    tables: int
    batch_tables: int
    rows: int  # in all the tables of one batch element
    entries: int
    unit: int  # an entry's values begin at the element `source * unit`
    width: int  # of the widest table
    vector: int  # divides every width
    pitch: int  # the elements from one partial sum to the next
    chunk: int  # the fan-in of the reduction tree
    capacity: int  # the rows of one sparse gradient
