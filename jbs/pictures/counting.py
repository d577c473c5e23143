"""Takes the census of each kind of thing that can be drawn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Pair, Shape
from jbs.masks import plan as plans
from jbs.masks.rule import Rule, positions
from jbs.pictures.block_counts import FULL, PARTIAL, BlockCounts, coordinates_at, of_layout, pick
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout

type Survey = Callable[[Shape], BlockCounts]  # from the index of a matrix

CELLS = 128  # along a side of the picture
_DETAILED = 1024  # Up to this size, partial blocks show their entries.
_MOST_CHECKED, _CHECKED_AT_ONCE = 2**29, 2**22  # entries of the blocks that attention would mask

# Folding the bounds of a million rows takes XLA longer than running them, and makes it print a warning.
_plan = jax.jit(plans.build, static_argnums=1, compiler_options={"xla_disable_hlo_passes": "constant_folding"})


def stored(layout: Layout) -> Survey:
    return functools.partial(of_layout, jax.device_get(layout), most=CELLS)


def nonzero(x: BlockSparse) -> Survey:
    """A stored block is full if it holds no zero."""
    layout, rank = jax.device_get(x.layout), x.ndim - 2
    is_full = np.asarray(_without_zeros(x.blocks, *x.layout.coordinates, layout.shape))
    is_set = np.asarray(x.blocks.astype(bool)) if max(layout.shape) <= _DETAILED and not is_full.all() else None

    def survey(index: Shape) -> BlockCounts:
        census = of_layout(layout, index, CELLS, pick(is_full, rank, index))
        if is_set is not None:
            (rows, columns), (height, width) = coordinates_at(layout, index), layout.grid
            tiled = np.zeros((height, layout.block[0], width, layout.block[1]), bool)
            tiled[rows[rows >= 0], :, columns[rows >= 0]] = is_set[index][rows >= 0]
            dense = tiled.reshape(height * layout.block[0], width * layout.block[1])
            census.entries = dense[: layout.shape[0], : layout.shape[1]]
        return census

    return survey


@functools.partial(jax.jit, static_argnums=3)
def _without_zeros(blocks: jax.Array, rows: jax.Array, columns: jax.Array, shape: Pair) -> jax.Array:
    block = blocks.shape[-2], blocks.shape[-1]
    return _throughout(blocks.astype(bool), rows, columns, block, shape)


def _throughout(is_set: jax.Array, rows: jax.Array, columns: jax.Array, block: Pair, shape: Pair) -> jax.Array:
    """Whether each block is set wherever it lies inside the matrix."""
    with jax.numpy_rank_promotion("allow"):
        down, across = positions(rows * block[0], columns * block[1], block)
        return (is_set | (down >= shape[0]) | (across >= shape[1])).all((-2, -1))


def visible(rule: Rule, block: Pair) -> Survey:
    """Follows attention's plan, so the time does not grow with the number of full blocks."""
    on_host = jax.device_get(rule)

    def survey(index: Shape) -> BlockCounts:
        own = _rule_at(on_host, index)
        census = BlockCounts(rule.shape, block, CELLS, any(map(bool, own.overflow)))
        if 0 in rule.shape:
            return census
        plan = jax.device_get(_plan(own, block))
        counts = np.diff(plan.ends, axis=0, prepend=0).astype(np.int64)
        firsts, masked = plan.ends + plan.shifts - counts, int(plan.masked)
        tiles = np.arange(census.grid[1]) if plan.order is None else plan.order
        _add_spans(census, FULL, firsts[masked:], counts[masked:], tiles)
        firsts, counts = firsts[:masked], counts[:masked]
        if counts.sum() * math.prod(block) > _MOST_CHECKED:
            census.is_exact = False
            _add_spans(census, PARTIAL, firsts, counts, tiles)
        else:
            rows = np.indices(counts.shape)[1].ravel().repeat(counts.ravel())
            _add_checked(census, own, rows, tiles[_places(firsts.ravel(), counts.ravel())])
        if max(rule.shape) <= _DETAILED and census.totals["partial"]:
            census.entries = np.asarray(_entries(own))
        return census

    return survey


def _rule_at(rule: Rule, index: Shape) -> Rule:
    def part_at(part: Any) -> Any:
        if not isinstance(part, Layout):
            return jnp.asarray(pick(np.asarray(part), max(np.ndim(part) - 2, 0), index))
        if part.is_static and not part.batch_shape:
            return part
        # Dynamic, so that all the matrices share one compiled plan.
        tables = (pick(table, len(part.batch_shape), index) for table in part.tables)
        return Layout(part.shape, part.block, False, type(part.tables)(*map(jnp.asarray, tables)))

    return jax.tree.map(part_at, rule, is_leaf=lambda part: isinstance(part, Layout))


def _places(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Every place of some spans."""
    return (firsts + counts - counts.cumsum()).repeat(counts) + np.arange(counts.sum())


def _add_spans(census: BlockCounts, kind: int, firsts: np.ndarray, counts: np.ndarray, tiles: np.ndarray) -> None:
    """Counts `[spans, lines]`. The lines of one cell are laid over each other first, so a place is looked up once."""
    for row in range(0, census.grid[0], census.cell[0]):
        lines = slice(row, row + census.cell[0])
        begins, ends = np.sort(firsts[:, lines], None), np.sort(firsts[:, lines] + counts[:, lines], None)
        edges = np.union1d(begins, ends)
        times = begins.searchsorted(edges[:-1], "right") - ends.searchsorted(edges[:-1], "right")
        lengths = np.where(times > 0, np.diff(edges), 0)
        census.add(kind, row, tiles[_places(edges[:-1], lengths)], times.repeat(lengths))


def _add_checked(census: BlockCounts, rule: Rule, rows: np.ndarray, columns: np.ndarray) -> None:
    """Counts blocks by their entries. A block that attention masks can prove empty, or full."""
    size = min(_CHECKED_AT_ONCE // math.prod(census.block), math.prod(census.grid))
    padded = np.pad([rows, columns], [(0, 0), (0, -len(rows) % size)], constant_values=-1).astype(np.int32)
    for down, across in padded.reshape(2, -1, size).swapaxes(0, 1):
        some, whole = jax.device_get(_verdicts(rule, down, across, census.block))
        census.add(whole, np.where(some, down, -1), across)


@functools.partial(jax.jit, static_argnums=3)
def _verdicts(rule: Rule, rows: jax.Array, columns: jax.Array, block: Pair) -> tuple[jax.Array, jax.Array]:
    seen = rule.visible(rows * block[0], columns * block[1], block)
    return seen.any((-2, -1)), _throughout(seen, rows, columns, block, rule.shape)


@jax.jit
def _entries(rule: Rule) -> jax.Array:
    corner = jnp.zeros(1, jnp.int32)
    return rule.visible(corner, corner, rule.shape)[0]
