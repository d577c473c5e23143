"""Launches the kernels that plan a mask of traced bounds and segment ids, such as that of packed documents.

`jbs.masks.plan.build` gives the same plan in plain JAX, which XLA takes a second to compile in every process.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Pair
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.masks.plan import transposed_term
from jbs.masks.reach import HASHES
from jbs.masks.rule import Rule, Term
from jbs.ops.attention.config import AttentionConfig
from jbs.sparse.layout import grid_of
from jbs_kernels.attention.plan import attention_id_runs_kernel, attention_plan_kernel
from jbs_kernels.attention.specs import PlanSpec

SPANS, MASKED_SPANS = 3, 2
_IDS_PER_PROGRAM = 128


def can_plan(rule: Rule) -> bool:
    """Whether the rule is one term of bounds and ids alone, and is not known while compiling."""
    term, *others = rule.terms
    is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(term))
    has_flags = term.row_flags is not None or term.column_flags is not None
    return is_traced and not (
        others or has_flags or term.layouts or term.bitmaps or term.interval or term.predicates or term.excluded
    )


def stacked_bounds(term: Term) -> jax.Array | np.ndarray:
    """`TermInputs.bounds`, as `[..., 1, 1, 4]` if any of them is an array."""
    bounds = [0 if x is None else x for x in term.bounds]
    xp = jnp if any(isinstance(x, jax.Array) for x in bounds) else np
    return xp.stack(xp.broadcast_arrays(*(xp.asarray(x, np.int32) for x in bounds)), axis=-1)


def span_table(rule: Rule, tile: Pair, transposed: bool) -> jax.Array:
    """`Inputs.span_table` for a rule that `can_plan`, or for its transpose."""
    term = transposed_term(rule.terms[0]) if transposed else rule.terms[0]
    rows, columns = rule.shape[::-1] if transposed else rule.shape
    bounds, ids = stacked_bounds(term), term.ids
    batch = np.broadcast_shapes(bounds.shape[:-3], *(x.shape[:-2] for pair in ids for x in pair))
    batches, hashes = Batches(batch, batch), tuple(HASHES.ravel().tolist())
    spec = PlanSpec(
        rows,
        columns,
        hashes,
        bounded=tuple(x is not None for x in term.bounds),
        bounds=batches.map_to(bounds.shape[:-3]),
        ids=tuple((batches.map_to(a.shape[:-2]), batches.map_to(b.shape[:-2])) for a, b in ids),
    )
    shape = (*batch, grid_of((rows, columns), tile)[0], 2 * SPANS)
    table: jax.Array = launch(
        attention_plan_kernel,
        bounds,
        tuple((a, b, _hash_tables(b, PlanSpec(0, columns, hashes))) for a, b in ids),
        out=jax.ShapeDtypeStruct(shape, jnp.int32),
        programs=math.prod(shape[:-1]),
        config=AttentionConfig(*tile),
        X=spec,
    )
    return table


def _hash_tables(ids: jax.Array, spec: PlanSpec) -> jax.Array:
    """The hash tables of the columns' ids, as `[matrices, spec.table_size]`."""
    matrices = ids.size // spec.columns
    tables: jax.Array = launch(
        attention_id_runs_kernel,
        ids.reshape(-1),
        out=jnp.zeros((matrices, spec.table_size), jnp.int32),
        programs=matrices * -(-spec.columns // _IDS_PER_PROGRAM),
        config=AttentionConfig(1, _IDS_PER_PROGRAM),
        X=spec,
    )
    return tables
