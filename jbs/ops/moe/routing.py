"""Sorts the tokens' assignments by expert, and sums each token's rows again."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend, Choice
from jbs.core.linear import Arrays, LinearMap
from jbs.core.operand import Vectors
from jbs.core.operation import apply
from jbs.ops.embedding import dispatch
from jbs.ops.embedding.problem import Bags, Catalog, Plan
from jbs.ops.moe.sort import SortByExpert, is_expert


class Routing(NamedTuple):
    """An assignment is one of a token's `k` experts. Sorted by expert, the assignments are the grouped GEMMs' rows."""

    bounds: Any  # `[..., E + 1]`: each expert's first row. The assignments to no expert come last.
    tokens: Any  # `[..., rows]`: each row's token
    rows: Any  # `[..., T * k]`: each assignment's row, or -1 if it has no expert


def route(
    backend: Choice, experts: jax.Array, weights: jax.Array, num_experts: int, capacity: int | None = None
) -> tuple[Routing, jax.Array]:
    """Takes `[..., T, k]` arrays, and returns the routing as operands, with each row's weight.

    If at most `capacity` assignments name an expert, there are only so many rows.
    """
    k, experts, weights = experts.shape[-1], jax.lax.collapse(experts, -2), jax.lax.collapse(weights, -2)
    is_valid = is_expert(experts, num_experts)
    bounds, order, rows = apply(SortByExpert(backend, num_experts), Vectors(experts))
    weights = jnp.where(is_valid, weights, 0)
    routing = Routing(Vectors(bounds), Vectors(order[..., :capacity] // k), Vectors(jnp.where(is_valid, rows, -1)))
    return routing, _Permutation()((order, rows), (weights,))[0][..., :capacity]


@dataclasses.dataclass(frozen=True)
class _Permutation(LinearMap):
    """Takes an order and its inverse. Its transpose is then a gather too, where JAX's own would be a scatter-add."""

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        return [jnp.take_along_axis(inputs[0], constants[0], -1, mode="promise_in_bounds")]

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Arrays:
        return self(constants[::-1], cotangents)


def bags_of(table: jax.Array, indices: jax.Array, tokens: int) -> tuple[Plan, jax.Array]:
    """The plan and the offsets of a pooled lookup in `table`, in which the tokens have equal shares of `indices`."""
    offsets = jnp.arange(tokens + 1, dtype=jnp.int32) * (indices.shape[-1] // tokens)
    catalog = Catalog(table.shape[-2:-1], table.shape[-1:])
    plan = Plan(catalog, (0,), (tokens,), is_concatenated=True, is_mean=False, has_equal_bags=True)
    return plan, jnp.expand_dims(offsets, range(indices.ndim - 1))


def summed_rows(backend: Backend, values: jax.Array, rows: jax.Array, tokens: int) -> jax.Array:
    """Each token's sum of its rows of `values`, in float32 and in the order of its assignments."""
    plan, offsets = bags_of(values, rows, tokens)
    return dispatch.implementation(backend).pooled_lookup(plan, (values,), Bags(rows, offsets, None), values.dtype)
