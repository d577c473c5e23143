"""Launches the kernels that read embedding bags."""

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
from jbs.ops.embedding.problem import Arrays, Bags, Plan
from jbs.ops.embedding.sorted_entries import Entries
from jbs.ops.quantize.config import GROUP_SIZES
from jbs_kernels.embedding.lookup import lookup_kernel, weight_gradient_kernel
from jbs_kernels.embedding.specs import Facts, Lookups, Sums
from jbs_kernels.embedding.update import partial_sums_kernel, row_sums_kernel


def look_up(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:
    group_size = plan.catalog.group_size
    if group_size and group_size not in GROUP_SIZES:
        return xla.look_up(plan, tables, bags, dtype)
    shapes = plan.catalog.heights, plan.catalog.widths
    is_swept = configs.is_swept(*shapes, tables[0].dtype, bags.indices.shape[-1], _bag_length(bags))
    if group_size:
        config = configs.for_packed_lookup(_bag_length(bags), group_size)
    elif is_swept:
        config = configs.for_sweep(bags.weights is None and not plan.is_mean)
    else:
        config = configs.for_lookup(_bag_length(bags), tables[0].dtype)
    batch = bags.batch(tables[0].shape[:-2])
    arguments, spec = _describe(plan, tables, bags, batch, config, is_swept=is_swept)
    out = jax.ShapeDtypeStruct((*batch, plan.units, plan.unit), dtype)
    return launch(lookup_kernel, *arguments, out=out, programs=math.prod(batch) * spec.jobs, config=config, X=spec)


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:
    if plan.catalog.group_size:
        return xla.weight_gradient(plan, tables, bags, cotangent)
    config = configs.for_weight_gradient(_bag_length(bags), tables[0].dtype)
    batch = bags.batch(tables[0].shape[:-2], cotangent.shape[:-2])
    arguments, spec = _describe(plan, tables, bags, batch, config, cotangent)
    out, programs = jnp.zeros((*batch, spec.indices), jnp.float32), math.prod(batch) * spec.jobs
    return launch(weight_gradient_kernel, *arguments, cotangent, out=out, programs=programs, config=config, X=spec)


def slots(heights: Shape) -> list[int]:
    """Each table's place among those that have rows, which alone are given to a kernel."""
    return (np.cumsum(np.array(heights) > 0) - 1).tolist()


def _bag_length(bags: Bags) -> float:
    return bags.indices.shape[-1] / (bags.offsets.shape[-1] - 1)


def _progression(values: Shape) -> Shape:
    """The first value and the step to each next one, or nothing if the steps differ."""
    steps = {later - earlier for earlier, later in itertools.pairwise(values)} or {0}
    return (values[0], *steps) if len(steps) == 1 else ()


def _describe(
    plan: Plan,
    tables: Arrays,
    bags: Bags,
    batch: Shape,
    config: EmbeddingConfig,
    cotangent: Any = None,
    is_swept: bool = False,
) -> tuple[tuple[Any, ...], Lookups]:
    """A kernel's first arguments, and its spec. With a cotangent, a job has all the columns of its bags."""
    catalog, batches = plan.catalog, Batches(batch, batch)
    features = [feature for feature in plan.features if feature.bags and catalog.widths[feature.table]]
    widths = [catalog.widths[feature.table] for feature in features]
    vector = catalog.group_size or 16 // tables[0].dtype.itemsize
    cuts, kinds = configs.cuts(widths, config, vector, least=catalog.group_size or 1)
    facts, jobs, places = [], 0, slots(catalog.usable)
    for (table, *rest), width, kind in zip(features, widths, kinds, strict=True):
        facts.append(Facts(jobs, kind, max(places[table], 0), catalog.usable[table], width, *rest))
        across = -(-width // cuts[kind].columns) if cotangent is None else 1
        jobs += -(-facts[-1].bags // cuts[kind].rows) * across
    used = tuple(table for table in tables if table.size)
    spec = Lookups(
        cuts=cuts,
        features=len(features),
        progressions=tuple(map(_progression, zip(*facts, strict=True))),
        jobs=checks.count("the number of tiles in the result", jobs),
        indices=bags.indices.shape[-1],
        bags=bags.offsets.shape[-1] - 1,
        unit=plan.unit,
        units=plan.units,
        is_mean=plan.is_mean,
        is_swept=is_swept,
        group=catalog.group_size,
        has_tail=any(table.size % 4 for table in used),
        table_count=math.prod(tables[0].shape[:-2]),
        table_map=batches.map_to(tables[0].shape[:-2]),
        index_map=batches.map_to(bags.indices.shape[:-1]),
        offset_map=batches.map_to(bags.offsets.shape[:-1]),
        weight_map=() if bags.weights is None else batches.map_to(bags.weights.shape[:-1]),
        cotangent_map=() if cotangent is None else batches.map_to(cotangent.shape[:-2]),
    )
    return (used, tuple(x for x in bags if x is not None), np.array(facts, np.int32)), spec


def dense_sums(entries: Entries, dtype: Any) -> Arrays:
    shapes = zip(entries.catalog.heights, entries.catalog.widths, strict=True)
    return _change(entries, "dense", None, tuple(jnp.zeros((*entries.batch, *shape), dtype) for shape in shapes))[0]


def sparse_sums(entries: Entries, capacity: int) -> jax.Array:
    values = jnp.zeros((*entries.batch, capacity, entries.catalog.width), jnp.float32)
    return _sum_rows(entries, "sparse", None, ((values,),), capacity)[0][0]


def step(entries: Entries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:
    if not states:
        return _change(entries, "sgd", rates, tables)[0], ()
    tables, states = _change(entries, "adagrad", rates, tables, states)
    return tables, states


def _change(entries: Entries, action: str, rates: jax.Array | None, *targets: Arrays) -> list[Arrays]:
    """Runs the kernel on tuples with an array for each table. It is not given those of empty tables."""
    heights, places = entries.catalog.usable, slots(entries.catalog.usable)
    used = tuple(tuple(x for x, height in zip(arrays, heights, strict=True) if height) for arrays in targets)
    return [
        tuple(new[places[table]] if heights[table] else x for table, x in enumerate(old))
        for old, new in zip(targets, _sum_rows(entries, action, rates, used, 0), strict=True)
    ]


def _sum_rows(entries: Entries, action: str, rates: jax.Array | None, targets: Any, capacity: int) -> Any:
    catalog, config = entries.catalog, configs.for_row_sums()
    cuts, kinds = configs.cuts([max(width, 1) for width in catalog.widths], config, 4)
    columns = zip(catalog.first_rows, kinds, slots(catalog.usable), catalog.usable, catalog.widths, strict=False)
    facts = np.array([Facts(*fields) for fields in columns], np.int32)
    spec = Sums(
        cuts=cuts,
        tables=len(facts),
        parts=entries.matrices * len(facts),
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
    starts, first_runs = entries.runs()
    heights = np.array([[cuts[kind].rows for kind in kinds]], np.int32)
    jobs = (jnp.diff(first_runs).reshape(-1, spec.tables) + (heights - 1)) // heights
    first_jobs = jnp.cumulative_sum(jobs.ravel(), dtype=jnp.int32, include_initial=True)
    return launch(
        row_sums_kernel,
        arrays,
        _partial_sums(arrays, facts, spec),
        (starts, first_runs, first_jobs),
        facts,
        rates,
        out=targets,
        programs=configs.row_sum_programs(len(starts) // int(heights.min()) + spec.parts, device.target()),
        config=config,
        X=spec,
        ACTION=action,
    )


def _partial_sums(arrays: Arrays, facts: np.ndarray, spec: Sums) -> jax.Array:
    """The levels of the tree, one after another. Only the sums that lie within one run are written."""
    config = configs.for_partial_sums(spec.width)
    partials: Any = jax.ShapeDtypeStruct((spec.entries // (spec.chunk - 1) + 1, spec.pitch), jnp.float32)
    span, first = spec.chunk, 0
    while first == 0 or span <= spec.entries:
        count = spec.entries // span
        programs = -(-count // config.block_m)
        partials = launch(
            partial_sums_kernel,
            arrays,
            facts,
            out=partials,
            programs=programs,
            config=config,
            X=spec,
            SPAN=span,
            FIRST=first,
        )
        span, first = span * spec.chunk, first + max(count, 1)
    return partials
