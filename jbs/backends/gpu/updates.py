"""Launches the kernels that sum entries by row, and store the sums or step with them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.backends import device
from jbs.backends.entries import Entries
from jbs.backends.gpu import embedding_tiling
from jbs.backends.gpu.embedding import Arrays, slots
from jbs.backends.gpu.launch import launch
from jbs_kernels.embedding.specs import Facts, Sums
from jbs_kernels.embedding.update import partial_sums_kernel, row_sums_kernel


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
    catalog, tiles = entries.catalog, embedding_tiling.for_row_sums()
    cuts, kinds = embedding_tiling.cuts([max(width, 1) for width in catalog.widths], tiles, 4)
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
        chunk=embedding_tiling.CHUNK,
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
        programs=embedding_tiling.row_sum_programs(len(starts) // int(heights.min()) + spec.parts, device.target()),
        tiles=tiles,
        X=spec,
        ACTION=action,
    )


def _partial_sums(arrays: Arrays, facts: np.ndarray, spec: Sums) -> jax.Array:
    """The levels of the tree, one after another. Only the sums that lie within one run are written."""
    tiles = embedding_tiling.for_partial_sums(spec.width)
    partials: Any = jax.ShapeDtypeStruct((spec.entries // (spec.chunk - 1) + 1, spec.pitch), jnp.float32)
    span, first = spec.chunk, 0
    while first == 0 or span <= spec.entries:
        count = spec.entries // span
        programs = -(-count // tiles.rows)
        partials = launch(
            partial_sums_kernel,
            arrays,
            facts,
            out=partials,
            programs=programs,
            tiles=tiles,
            X=spec,
            SPAN=span,
            FIRST=first,
        )
        span, first = span * spec.chunk, first + max(count, 1)
    return partials
