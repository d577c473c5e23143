"""Counts the full and partial blocks of a layout, a BlockSparse or a mask, for drawing."""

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

type BlockCounter = Callable[[Shape], BlockCounts]  # takes the batch index of a matrix

CELLS = 128  # along a side of the picture
_DETAILED = 1024  # Up to this size, partial blocks show their entries.
_MOST_CHECKED, _CHECKED_AT_ONCE = 2**29, 2**22  # in entries of the blocks that attention would mask

# Constant-folding the bounds of a million rows takes XLA longer than running them, and makes it print a warning.
_plan = jax.jit(plans.build, static_argnums=1, compiler_options={"xla_disable_hlo_passes": "constant_folding"})


def stored(layout: Layout) -> BlockCounter:
    return functools.partial(of_layout, jax.device_get(layout), max_cells=CELLS)


def nonzero(x: BlockSparse) -> BlockCounter:
    """Counts the stored blocks of an array. One counts as full if it holds no zero."""
    layout, rank = jax.device_get(x.layout), x.ndim - 2
    is_full = np.asarray(_without_zeros(x.blocks, *x.layout.coordinates, layout.shape))
    is_set = np.asarray(x.blocks.astype(bool)) if max(layout.shape) <= _DETAILED and not is_full.all() else None

    def count_blocks(index: Shape) -> BlockCounts:
        block_counts = of_layout(layout, index, CELLS, pick(is_full, rank, index))
        if is_set is not None:
            (rows, columns), (height, width) = coordinates_at(layout, index), layout.grid
            tiled = np.zeros((height, layout.block[0], width, layout.block[1]), bool)
            tiled[rows[rows >= 0], :, columns[rows >= 0]] = is_set[index][rows >= 0]
            dense = tiled.reshape(height * layout.block[0], width * layout.block[1])
            block_counts.entries = dense[: layout.shape[0], : layout.shape[1]]
        return block_counts

    return count_blocks


@functools.partial(jax.jit, static_argnums=3)
def _without_zeros(blocks: jax.Array, rows: jax.Array, columns: jax.Array, shape: Pair) -> jax.Array:
    block = blocks.shape[-2], blocks.shape[-1]
    return _is_all_set(blocks.astype(bool), rows, columns, block, shape)


def _is_all_set(is_set: jax.Array, rows: jax.Array, columns: jax.Array, block: Pair, shape: Pair) -> jax.Array:
    """Whether each block is set wherever it lies inside the matrix."""
    with jax.numpy_rank_promotion("allow"):
        entry_rows, entry_columns = positions(rows * block[0], columns * block[1], block)
        return (is_set | (entry_rows >= shape[0]) | (entry_columns >= shape[1])).all((-2, -1))


def visible(rule: Rule, block: Pair) -> BlockCounter:
    """Counts a mask's blocks from attention's plan, so the time does not grow with the number of full blocks."""
    on_host = jax.device_get(rule)

    def count_blocks(index: Shape) -> BlockCounts:
        matrix_rule = _rule_at(on_host, index)
        block_counts = BlockCounts(rule.shape, block, CELLS, any(map(bool, matrix_rule.overflow)))
        if 0 in rule.shape:
            return block_counts
        plan = jax.device_get(_plan(matrix_rule, block))
        counts = np.diff(plan.ends, axis=0, prepend=0).astype(np.int64)
        firsts, masked = plan.ends + plan.shifts - counts, int(plan.masked)
        tiles = np.arange(block_counts.grid[1]) if plan.tile_list is None else plan.tile_list
        _add_spans(block_counts, FULL, firsts[masked:], counts[masked:], tiles)
        firsts, counts = firsts[:masked], counts[:masked]
        if counts.sum() * math.prod(block) > _MOST_CHECKED:
            block_counts.is_exact = False
            _add_spans(block_counts, PARTIAL, firsts, counts, tiles)
        else:
            rows = np.indices(counts.shape)[1].ravel().repeat(counts.ravel())
            _add_checked(block_counts, matrix_rule, rows, tiles[_span_positions(firsts.ravel(), counts.ravel())])
        if max(rule.shape) <= _DETAILED and block_counts.totals["partial"]:
            block_counts.entries = np.asarray(_entries(matrix_rule))
        return block_counts

    return count_blocks


def _rule_at(rule: Rule, index: Shape) -> Rule:
    def part_at(part: Any) -> Any:
        if not isinstance(part, Layout):
            return jnp.asarray(pick(np.asarray(part), max(np.ndim(part) - 2, 0), index))
        if part.is_static and not part.batch_shape:
            return part
        # The layout is made dynamic, so that all the matrices share one compiled plan.
        tables = (pick(table, len(part.batch_shape), index) for table in part.tables)
        return Layout(part.shape, part.block, False, type(part.tables)(*map(jnp.asarray, tables)))

    return jax.tree.map(part_at, rule, is_leaf=lambda part: isinstance(part, Layout))


def _span_positions(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Expands spans into all the positions that they contain."""
    return (firsts + counts - counts.cumsum()).repeat(counts) + np.arange(counts.sum())


def _add_spans(block_counts: BlockCounts, kind: int, firsts: np.ndarray, counts: np.ndarray, tiles: np.ndarray) -> None:
    """Counts the blocks of `[spans, tile rows]` spans.

    The spans of the tile rows in one row of cells are merged first, so that each position is looked up only once.
    """
    for row in range(0, block_counts.grid[0], block_counts.cell[0]):
        tile_rows = slice(row, row + block_counts.cell[0])
        begins, ends = np.sort(firsts[:, tile_rows], None), np.sort(firsts[:, tile_rows] + counts[:, tile_rows], None)
        edges = np.union1d(begins, ends)
        times = begins.searchsorted(edges[:-1], "right") - ends.searchsorted(edges[:-1], "right")
        lengths = np.where(times > 0, np.diff(edges), 0)
        block_counts.add(kind, row, tiles[_span_positions(edges[:-1], lengths)], times.repeat(lengths))


def _add_checked(block_counts: BlockCounts, rule: Rule, rows: np.ndarray, columns: np.ndarray) -> None:
    """Counts blocks by evaluating their entries, since a block that attention masks may be empty or full."""
    size = min(_CHECKED_AT_ONCE // math.prod(block_counts.block), math.prod(block_counts.grid))
    padded = np.pad([rows, columns], [(0, 0), (0, -len(rows) % size)], constant_values=-1).astype(np.int32)
    for block_rows, block_columns in padded.reshape(2, -1, size).swapaxes(0, 1):
        is_any, is_all = jax.device_get(_any_and_all(rule, block_rows, block_columns, block_counts.block))
        block_counts.add(is_all, np.where(is_any, block_rows, -1), block_columns)


@functools.partial(jax.jit, static_argnums=3)
def _any_and_all(rule: Rule, rows: jax.Array, columns: jax.Array, block: Pair) -> tuple[jax.Array, jax.Array]:
    seen = rule.visible(rows * block[0], columns * block[1], block)
    return seen.any((-2, -1)), _is_all_set(seen, rows, columns, block, rule.shape)


@jax.jit
def _entries(rule: Rule) -> jax.Array:
    corner = jnp.zeros(1, jnp.int32)
    return rule.visible(corner, corner, rule.shape)[0]
