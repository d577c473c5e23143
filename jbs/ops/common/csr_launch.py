"""Describes the arrays of the kernels that go entry by entry, and launches one for each level of its pieces."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.kernel import Mixed, launch
from jbs.ops.common import csr_config
from jbs.ops.common.csr_config import CsrConfig
from jbs_kernels.common.specs import Rows, RowTree


def row_tree(a: Operand, batches: Batches, config: CsrConfig) -> RowTree:
    sizes = csr_config.piece_sizes(a, config)
    spans = tuple(itertools.accumulate(sizes, operator.mul, initial=1))
    heights = (a.shape[0], *(-(-a.pattern.capacity // span) * a.block[0] for span in spans[1:]))
    checks.count("the number of pieces in the matrix's rows", max(heights))
    return RowTree(batches.describe(dataclasses.replace(a, data=None)), batches.matrices, sizes, spans, heights)


def launch_tree(
    kernel: Any,
    arguments: tuple[Any, ...],
    spec: Any,
    configs: tuple[CsrConfig, CsrConfig],
    out: Mixed,
    partial_row: Any,
    slices: int = 1,
) -> Mixed:
    """Launches a kernel for each level of pieces in `spec.tree`, and then for the rows.

    Args:
        kernel: Takes `arguments`, the partial results of each earlier level, and the two parts of `out`.
        arguments: Arrays.
        spec: Its `SPEC`.
        configs: For the rows, and for the pieces.
        out: What it stores at each entry, as initial values, a shape or None; and the shapes of the rows' results.
        partial_row: For each of those results, the shape of a partial result's row.
        slices: How many programs share a tile's rows.
    """
    tree, at_entries = spec.tree, out.in_place
    results: list[Any] = []
    for level in (*range(1, len(tree.heights)), 0):
        config, rows = configs[level > 0], (tree.matrices, tree.heights[level])
        fresh = jax.tree.map(lambda x, rows=rows: x.update(shape=rows + x.shape), partial_row) if level else out.fresh
        programs = -(-rows[0] // config.packed) * -(-rows[1] // config.block_m) * slices
        run = functools.partial(
            launch, kernel, *arguments, tuple(results), programs=programs, config=config, SPEC=spec, LEVEL=level
        )
        if at_entries is None or level > 1:
            result = run(None, out=fresh)
        elif isinstance(at_entries, jax.ShapeDtypeStruct):
            outputs = run(out=(at_entries, *fresh))
            at_entries, result = outputs[0], tuple(outputs[1:])
        else:
            at_entries, result = run(out=Mixed(at_entries, fresh))
        results.append(result)
    return Mixed(at_entries, results[-1])


def in_entries(blocks: jax.Array, batches: Batches, interleaved: int) -> tuple[jax.Array, Rows]:
    """`in_rows` for blocks, as matrices of one column."""
    return in_rows(jax.lax.collapse(blocks, -3)[..., None], batches, interleaved)


def in_rows(x: jax.Array, batches: Batches, interleaved: int) -> tuple[jax.Array, Rows]:
    """Dense `[..., M, N]` matrices as a kernel takes them: with their last `interleaved` batch axes after `M`.

    A caller that holds `[tokens, heads, size]` transposes it to make the heads a batch axis. XLA cancels that transpose
    against this one, so the kernel reads the array in place.
    """
    (height, width), inner = x.shape[-2:], math.prod(x.shape[-2 - interleaved : -2])
    starts = tuple(
        (divisor, size, stride * width * (1 if stride < inner else height))
        for divisor, size, stride in batches.map_to(x.shape[:-2])
    )
    return jnp.moveaxis(x, -2, -2 - interleaved), Rows(starts, inner * width, x.size > checks.MAX_EXTENT)


def shared_axes(batch: Shape, layout_batch: Shape) -> int:
    """The number of last batch axes along which the matrices share their layout."""
    return next((n for n, size in enumerate(reversed(layout_batch)) if size != 1), len(batch))
