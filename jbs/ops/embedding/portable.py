"""Launches the Triton kernels for pooled lookups, and for the segment sums of their backward pass."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.embedding import config as configs
from jbs.ops.embedding import xla
from jbs.ops.embedding.config import EmbeddingConfig
from jbs.ops.embedding.problem import Arrays, BagMembership, Bags, Plan
from jbs.ops.embedding.sorted_entries import SortedEntries
from jbs.ops.quantize.config import GROUP_SIZES
from jbs_kernels.embedding.lookup import lookup_kernel, lookup_pieces_kernel
from jbs_kernels.embedding.requests import PIECES_PER_PROGRAM
from jbs_kernels.embedding.specs import LookupSpec, Metadata, SegmentSumSpec
from jbs_kernels.embedding.update import partial_sums_kernel, row_sums_kernel
from jbs_kernels.embedding.weight_gradient import weight_gradient_kernel


def pooled_lookup(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:
    group_size = plan.catalog.group_size
    if group_size and group_size not in GROUP_SIZES:
        return xla.pooled_lookup(plan, tables, bags, dtype)
    shapes = plan.catalog.heights, plan.catalog.widths
    sorts_indices = configs.sorts_indices(*shapes, tables[0].dtype, bags.indices.shape[-1], _bag_length(bags))
    batch, dtype_in = bags.batch(tables[0].shape[:-2]), tables[0].dtype

    def plain_config(length: float) -> EmbeddingConfig:
        return configs.for_mx4_lookup(length, group_size) if group_size else configs.for_lookup(length, dtype_in)

    partials, config = (), plain_config(_piece_size(bags))
    arguments, spec = _describe(plan, tables, bags, batch, config)
    if spec.pieces:
        count = spec.batch_count * spec.pieces
        outputs = jax.ShapeDtypeStruct((count, spec.pitch), jnp.float32), jax.ShapeDtypeStruct((count,), jnp.int32)
        programs = _piece_programs(spec)
        partials = launch(lookup_pieces_kernel, *arguments, out=outputs, programs=programs, config=config, SPEC=spec)

    config = plain_config(_bag_length(bags))
    if sorts_indices and not group_size:
        config = configs.for_sorted_lookup(bags.weights is None and not plan.is_mean)
    elif _bag_length(bags) > _piece_size(bags) and not group_size and len(set(plan.catalog.widths)) == 1:
        config = configs.for_long_bags(dtype_in)
    arguments, spec = _describe(plan, tables, bags, batch, config, sorts_indices=sorts_indices)
    out, programs = jax.ShapeDtypeStruct((*batch, plan.units, plan.unit), dtype), spec.batch_count * spec.work_items
    return launch(lookup_kernel, *arguments, tuple(partials), out=out, programs=programs, config=config, SPEC=spec)


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:
    if plan.catalog.group_size:
        return xla.weight_gradient(plan, tables, bags, cotangent)
    config = configs.for_weight_gradient(_bag_length(bags), tables[0].dtype)
    batch = bags.batch(tables[0].shape[:-2], cotangent.shape[:-2])
    arguments, spec = _describe(plan, tables, bags, batch, config, cotangent)
    run = functools.partial(launch, weight_gradient_kernel, *arguments, cotangent, config=config, SPEC=spec)
    out = jnp.zeros((*batch, spec.indices), jnp.float32)
    out = run(out=out, programs=spec.batch_count * spec.work_items, PIECES=False)
    if spec.pieces:
        out = run(out=out, programs=_piece_programs(spec), PIECES=True)
    divisor = BagMembership.of(plan, bags).divisor if plan.is_mean else None
    return out if divisor is None else out / divisor


def _piece_programs(spec: LookupSpec) -> int:
    """A program for each piece if most are in use. Otherwise just enough to fill the GPU and to look at every piece."""
    pieces = spec.batch_count * spec.pieces
    if spec.indices > spec.bags * spec.piece:
        return pieces
    return max(min(pieces, 32 * device.target().multiprocessors), -(-pieces // PIECES_PER_PROGRAM.value))


def table_slots(heights: Shape) -> list[int]:
    """Each table's position among the non-empty tables, which are the only ones that a kernel is given."""
    return (np.cumsum(np.array(heights) > 0) - 1).tolist()


def _bag_length(bags: Bags) -> float:
    return bags.indices.shape[-1] / (bags.offsets.shape[-1] - 1)


def _piece_size(bags: Bags) -> int:
    return configs.piece_size(bags.indices.shape[-1], _bag_length(bags))


def _progression(values: Shape) -> Shape:
    """Returns `(first, step)` if the values form an arithmetic progression, or else `()`."""
    steps = {later - earlier for earlier, later in itertools.pairwise(values)} or {0}
    return (values[0], *steps) if len(steps) == 1 else ()


def _describe(
    plan: Plan,
    tables: Arrays,
    bags: Bags,
    batch: Shape,
    config: EmbeddingConfig,
    cotangent: Any = None,
    sorts_indices: bool = False,
) -> tuple[tuple[Any, ...], LookupSpec]:
    """Returns a lookup kernel's tables, request and metadata, and its spec.

    With a cotangent, the spec is for the weight gradient, where one work item covers all the columns of its bags.
    """
    catalog, batches = plan.catalog, Batches(batch, batch)
    features = [feature for feature in plan.features if feature.bags and catalog.widths[feature.table]]
    widths = [catalog.widths[feature.table] for feature in features]
    vector = catalog.group_size or 16 // tables[0].dtype.itemsize
    tile_shapes, shape_indices = configs.tile_shapes(widths, config, vector, min_columns=catalog.group_size or 1)
    meta, work_items, slots = [], 0, table_slots(catalog.effective_heights)
    for (table, *rest), width, shape_index in zip(features, widths, shape_indices, strict=True):
        meta.append(
            Metadata(work_items, shape_index, max(slots[table], 0), catalog.effective_heights[table], width, *rest)
        )
        column_tiles = -(-width // tile_shapes[shape_index].block_d) if cotangent is None else 1
        work_items += -(-meta[-1].bags // tile_shapes[shape_index].block_m) * column_tiles
    nonempty = tuple(table for table in tables if table.size)
    pieces = -(-bags.indices.shape[-1] // _piece_size(bags))
    checks.count("the number of pieces of bags in the whole batch", pieces * math.prod(batch), 2**30)
    longest = _bag_length(bags) if plan.has_equal_bags else bags.indices.shape[-1]
    spec = LookupSpec(
        tile_shapes=tile_shapes,
        features=len(features),
        progressions=tuple(map(_progression, zip(*meta, strict=True))),
        work_items=checks.count("the number of tiles in the result", work_items),
        indices=bags.indices.shape[-1],
        bags=bags.offsets.shape[-1] - 1,
        pieces=pieces if longest > _piece_size(bags) else 0,
        piece=_piece_size(bags),
        pitch=catalog.width + -catalog.width % 8,
        batch_count=math.prod(batch),
        unit=plan.unit,
        units=plan.units,
        is_mean=plan.is_mean,
        sorts_indices=sorts_indices,
        group_size=catalog.group_size,
        has_tail=any(table.size % 4 for table in nonempty),
        table_batch_count=math.prod(tables[0].shape[:-2]),
        table_map=batches.map_to(tables[0].shape[:-2]),
        index_map=batches.map_to(bags.indices.shape[:-1]),
        offset_map=batches.map_to(bags.offsets.shape[:-1]),
        weight_map=() if bags.weights is None else batches.map_to(bags.weights.shape[:-1]),
        cotangent_map=() if cotangent is None else batches.map_to(cotangent.shape[:-2]),
    )
    return (nonempty, tuple(x for x in bags if x is not None), np.array(meta, np.int32)), spec


def dense_gradient(entries: SortedEntries, dtype: Any) -> Arrays:
    shapes = zip(entries.catalog.heights, entries.catalog.widths, strict=True)
    return _update_tables(
        entries, "dense", None, tuple(jnp.zeros((*entries.batch, *shape), dtype) for shape in shapes)
    )[0]


def sparse_gradient(entries: SortedEntries, capacity: int) -> jax.Array:
    values = jnp.zeros((*entries.batch, capacity, entries.catalog.width), jnp.float32)
    return _segment_sum(entries, "sparse", None, ((values,),), capacity)[0][0]


def step(entries: SortedEntries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:
    if not states:
        return _update_tables(entries, "sgd", rates, tables)[0], ()
    tables, states = _update_tables(entries, "adagrad", rates, tables, states)
    return tables, states


def _update_tables(entries: SortedEntries, action: str, rates: jax.Array | None, *targets: Arrays) -> list[Arrays]:
    """Runs the segment sum on `targets`, each a tuple with one array per table. Empty tables pass through."""
    heights, slots = entries.catalog.effective_heights, table_slots(entries.catalog.effective_heights)
    nonempty = tuple(tuple(x for x, height in zip(arrays, heights, strict=True) if height) for arrays in targets)
    return [
        tuple(new[slots[table]] if heights[table] else x for table, x in enumerate(old))
        for old, new in zip(targets, _segment_sum(entries, action, rates, nonempty, 0), strict=True)
    ]


def _segment_sum(entries: SortedEntries, action: str, rates: jax.Array | None, targets: Any, capacity: int) -> Any:
    """Builds the tree of partial sums, then launches `row_sums_kernel` to change `targets` in place."""
    catalog, config = entries.catalog, configs.for_row_sums()
    tile_shapes, shape_indices = configs.tile_shapes([max(width, 1) for width in catalog.widths], config, 4)
    columns = zip(
        catalog.first_rows,
        shape_indices,
        table_slots(catalog.effective_heights),
        catalog.effective_heights,
        catalog.widths,
        strict=False,
    )
    meta = np.array([Metadata(*fields) for fields in columns], np.int32)
    spec = SegmentSumSpec(
        tile_shapes=tile_shapes,
        tables=len(meta),
        batch_tables=entries.batch_count * len(meta),
        rows=catalog.rows,
        entries=len(entries.keys),
        unit=entries.values.shape[1],
        width=catalog.width,
        vector=math.gcd(8, *catalog.widths),
        pitch=catalog.width,
        chunk=configs.CHUNK,
        capacity=capacity,
    )
    arrays = tuple(x for x in (entries.keys, entries.values, entries.sources, entries.scales) if x is not None)
    starts, first_segments = entries.segments()
    tile_heights = np.array([[tile_shapes[shape_index].block_m for shape_index in shape_indices]], np.int32)
    work_items = (jnp.diff(first_segments).reshape(-1, spec.tables) + (tile_heights - 1)) // tile_heights
    first_work_items = jnp.cumulative_sum(work_items.ravel(), dtype=jnp.int32, include_initial=True)
    return launch(
        row_sums_kernel,
        arrays,
        _partial_sums(arrays, meta, spec),
        (starts, first_segments, first_work_items),
        meta,
        rates,
        out=targets,
        programs=configs.row_sum_programs(len(starts) // int(tile_heights.min()) + spec.batch_tables, device.target()),
        config=config,
        SPEC=spec,
        ACTION=action,
    )


def _partial_sums(arrays: Arrays, meta: np.ndarray, spec: SegmentSumSpec) -> jax.Array:
    """Returns the levels of the reduction tree, concatenated. Only sums that lie within one segment are written."""
    config = configs.for_partial_sums(spec.width)
    partials: Any = jax.ShapeDtypeStruct((spec.entries // (spec.chunk - 1) + 1, spec.pitch), jnp.float32)
    span, level_start = spec.chunk, 0
    while level_start == 0 or span <= spec.entries:
        count = spec.entries // span
        programs = -(-count // config.block_m)
        partials = launch(
            partial_sums_kernel,
            arrays,
            meta,
            out=partials,
            programs=programs,
            config=config,
            SPEC=spec,
            SPAN=span,
            LEVEL_START=level_start,
        )
        span, level_start = span * spec.chunk, level_start + max(count, 1)
    return partials
