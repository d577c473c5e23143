"""Pooled embedding lookups: the sum or mean of each bag of rows, from one table or from many."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.core import backends
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import apply
from jbs.embedding import request as requests
from jbs.embedding.request import Request
from jbs.embedding.tables import Tables, checked, checked_table
from jbs.ops.embedding.operations import ABSENT, FLOAT32, Lookup
from jbs.ops.embedding.problem import Plan
from jbs.ops.quantize.api import MX4
from jbs.sparse.targets import as_int32


def embedding_bag(
    table: ArrayLike | MX4,
    indices: ArrayLike,
    offsets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mode: str = "sum",
) -> jax.Array:
    """For each bag `b`, the sum or mean of the rows `table[indices[offsets[b] : offsets[b + 1]]]`.

    An index outside the table, such as -1, adds nothing, has no gradient, and does not count towards a mean.
    An empty bag gives zeros.

    Args:
        table: `[rows, width]`, in float32, bfloat16, float16 or MX4. Sums are accumulated in float32.
        indices: `[N]` integers. Those past `offsets[-1]` are padding, and must be all 0 or all negative.
        offsets: `[bags + 1]` integers.
        weights: `[N]` per-sample weights that multiply the rows. A mean still divides by the number of rows.
        mode: "sum" or "mean".

    Returns:
        `[bags, width]`, in the table's dtype, or in float32 for MX4.

    Example:
        >>> table = jnp.array([[1.0], [10.0], [100.0]])
        >>> jbs.embedding_bag(table, jnp.array([0, 2, 1, -1]), jnp.array([0, 2, 2, 4])).tolist()
        [[101.0], [0.0], [10.0]]
    """
    return lookup(Tables((checked_table("table", table),), (0,)), Request(indices, offsets, weights), mode=mode)


def lookup(tables: Tables, request: Request, *, mode: str = "sum") -> Any:
    """Computes `embedding_bag` for every feature of a request, in one kernel launch.

    Returns:
        The features' results side by side, as `[B, sum of the features' widths]`. If the request has `batch_sizes`, it
        returns a list with one `[B_f, width]` array for each feature instead.

    Example:
        >>> tables = jbs.embedding.Tables.from_arrays([jnp.ones((4, 2)), jnp.full((9, 1), 5.0)])
        >>> request = jbs.embedding.Request(jnp.array([0, 3, 1, 8]), jnp.array([0, 2, 3, 3, 4]))
        >>> jbs.embedding.lookup(tables, request).tolist()
        [[2.0, 2.0, 0.0], [1.0, 1.0, 5.0]]
    """
    tables, request = checked(tables), requests.checked(request)
    plan = plan_of(tables, request, mode)
    checks.broadcast_batches(tables=tables.batch_shape, **requests.batch_shapes(request))
    requests.check_padding(request)
    dtype = FLOAT32 if plan.catalog.group_size else tables.arrays[0].dtype
    return _run(Lookup(backends.choice(), plan, dtype), tables, request)


def check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in ("sum", "mean"):
        raise ValueError(f"mode must be 'sum' or 'mean', got {mode!r}")


def plan_of(tables: Tables, request: Request, mode: Any) -> Plan:
    """Builds a lookup's plan. `tables` and `request` must each have been checked already."""
    check_mode(mode)
    sizes = requests.batch_sizes(request, len(tables.feature_to_table))
    plan = Plan(tables.catalog, tables.feature_to_table, sizes, request.batch_sizes is None, mode == "mean")
    checks.count("the size of the result, over the greatest common divisor of the widths,", plan.units)
    return plan


def operands_of(request: Request) -> tuple[Operand, Operand, Operand]:
    """The indices, offsets and weights in the form that `Bags` requires. An offset that decreases is clamped up."""
    indices, offsets, weights = as_int32(request.indices), as_int32(request.offsets), request.weights
    offsets = jax.lax.cummax(jnp.clip(offsets, 0, indices.shape[-1]), offsets.ndim - 1)
    if indices.shape[-1] == 0:  # Pad to one index: XLA can crash on reading an empty array under `shard_map`.
        indices, weights = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], 1), x.dtype), (indices, weights))
    return Vectors(indices), Vectors(offsets), ABSENT if weights is None else Vectors(weights)


@functools.partial(jax.jit, static_argnums=0)
def _run(operation: Lookup, tables: Tables, request: Request) -> Any:
    plan = operation.plan
    result = apply(operation, *operands_of(request), ABSENT, *map(Operand, jax.tree.leaves(tables)))
    batch = result.shape[:-2]
    if plan.is_concatenated:
        return result.reshape((*batch, plan.batch_sizes[0], sum(plan.widths)))
    return [
        result[..., feature.start : feature.start + feature.bags * feature.stride, :].reshape(
            (*batch, feature.bags, width)
        )
        for feature, width in zip(plan.features, plan.widths, strict=True)
    ]
