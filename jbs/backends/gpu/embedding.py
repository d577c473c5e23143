"""Launches the kernels that read embedding bags."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs import checks
from jbs.backends import xla
from jbs.backends.bags import Bags, Plan
from jbs.backends.gpu import embedding_tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.launch import launch
from jbs.backends.gpu.mx4 import GROUP_SIZES
from jbs.checks import Shape
from jbs_kernels.embedding.lookup import lookup_kernel, weight_gradient_kernel
from jbs_kernels.embedding.specs import Facts, Lookups
from jbs_kernels.specs import Tiles

type Arrays = tuple[jax.Array, ...]


def look_up(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:
    group_size = plan.catalog.group_size
    if group_size and group_size not in GROUP_SIZES:
        return xla.look_up(plan, tables, bags, dtype)
    shapes = plan.catalog.heights, plan.catalog.widths
    is_swept = embedding_tiling.is_swept(*shapes, tables[0].dtype, bags.indices.shape[-1], _bag_length(bags))
    if group_size:
        tiles = embedding_tiling.for_packed_lookup(_bag_length(bags), group_size)
    elif is_swept:
        tiles = embedding_tiling.for_sweep(bags.weights is None and not plan.is_mean)
    else:
        tiles = embedding_tiling.for_lookup(_bag_length(bags), tables[0].dtype)
    batch = bags.batch(tables[0].shape[:-2])
    arguments, spec = _describe(plan, tables, bags, batch, tiles, is_swept=is_swept)
    out = jax.ShapeDtypeStruct((*batch, plan.units, plan.unit), dtype)
    return launch(lookup_kernel, *arguments, out=out, programs=math.prod(batch) * spec.jobs, tiles=tiles, X=spec)


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:
    if plan.catalog.group_size:
        return xla.weight_gradient(plan, tables, bags, cotangent)
    tiles = embedding_tiling.for_weight_gradient(_bag_length(bags), tables[0].dtype)
    batch = bags.batch(tables[0].shape[:-2], cotangent.shape[:-2])
    arguments, spec = _describe(plan, tables, bags, batch, tiles, cotangent)
    out, programs = jnp.zeros((*batch, spec.indices), jnp.float32), math.prod(batch) * spec.jobs
    return launch(weight_gradient_kernel, *arguments, cotangent, out=out, programs=programs, tiles=tiles, X=spec)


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
    plan: Plan, tables: Arrays, bags: Bags, batch: Shape, tiles: Tiles, cotangent: Any = None, is_swept: bool = False
) -> tuple[tuple[Any, ...], Lookups]:
    """A kernel's first arguments, and its spec. With a cotangent, a job has all the columns of its bags."""
    catalog, batches = plan.catalog, Batches(batch, batch)
    features = [feature for feature in plan.features if feature.bags and catalog.widths[feature.table]]
    widths = [catalog.widths[feature.table] for feature in features]
    vector = catalog.group_size or 16 // tables[0].dtype.itemsize
    cuts, kinds = embedding_tiling.cuts(widths, tiles, vector, least=catalog.group_size or 1)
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
