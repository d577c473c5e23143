"""The Operations for attention's forward and backward passes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes, Axis, Name, divided
from jbs.ops.attention.dispatch import implementation
from jbs.ops.attention.problem import DIFFERENTIABLE, Parts, Problem, Statistics
from jbs.sparse import padding


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """A `Problem`'s output, its log-sum-exp, and what rounding took from that."""

    parts: Parts

    def result(self, *operands: Operand) -> Any:
        problem = self.parts.join(operands)
        return problem.output, problem.per_query, problem.per_query

    def axes(self, *operands: Operand) -> Axes:
        places = self.parts.places(operands)
        return _axes(self.parts.join(operands), {places.q: "q", places.k: "k", places.v: "v"}, ["out"])

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, parts=Parts.of(_own_heads(self.parts.join(operands), parts))[0])

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        problem = _opaque(self.parts.join(operands))
        if problem.shape[1]:
            out, peak, total = implementation(backend).forward(problem)
        else:
            out = jnp.zeros(problem.output.shape, problem.output.dtype)
            total = jnp.ones(problem.per_query.shape, jnp.float32)
            peak = total * (-jnp.inf if problem.sinks is None else problem.sinks)
        lse = peak + jnp.log(total)
        residue = jnp.where(jnp.isfinite(lse), (peak - jax.lax.optimization_barrier(lse)) + jnp.log(total), 0)
        return out, padding.poison(lse, problem.overflow(problem.batch)), residue

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands, result

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        operands, (out, lse, residue) = residuals
        problem, places = self.parts.join(operands), self.parts.places(operands)
        place_of = {name: places.data(name) for name in DIFFERENTIABLE if isinstance(problem.data(name), jax.Array)}
        batches = {name: batch for name, place in place_of.items() if (batch := wanted[place]) is not None}

        by_head = (*out.shape[:-4], problem.shape[0], *problem.heads, problem.value_size)
        # With sinks, only its output of 0 shows that a query sees nothing, and its cotangent may be NaN.
        weighted = jnp.where(out == 0, 0, out.astype(jnp.float32) * cotangent[0].astype(jnp.float32))
        mean = weighted.reshape(by_head).sum(-1)
        is_empty = lse == -jnp.inf
        mean = jnp.where(is_empty, 0, jnp.moveaxis(mean, -3, -1)[..., None, :] - cotangent[1])
        kept = Statistics(jnp.where(is_empty, jnp.inf, lse), mean, residue, out, cotangent[1])

        gradients = {}
        if batches.pop("sinks", None) is not None:
            gradients["sinks"] = -(jnp.exp(problem.sinks - kept.lse - residue) * mean).sum(-1, keepdims=True)
        if batches:
            summed = tuple((name, summed_axes(batch, problem.batch)) for name, batch in batches.items())
            parts, inputs = Parts.of((problem, cotangent[0], kept))
            gradients |= apply(AttentionGradients(self.backend, parts, summed), *inputs)
        by_place = {place_of[name]: gradient for name, gradient in gradients.items()}
        return [by_place.get(place) for place in range(len(operands))]


@dataclasses.dataclass(frozen=True)
class AttentionGradients(Operation):
    """The gradients of some fields of a `Problem`, given the output's cotangent and the `Statistics`."""

    parts: Parts
    summed: tuple[tuple[str, tuple[int, ...]], ...]  # each field, and the batch axes that its gradient is summed over

    def result(self, *operands: Operand) -> dict[str, jax.ShapeDtypeStruct]:
        problem = self.parts.join(operands)[0]
        joint = _joint(problem, operands)

        def like(data: Any, axes: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(after_summing(joint, axes) + data.shape[len(joint) :], data.dtype)

        return {name: like(problem.data(name), axes) for name, axes in self.summed}

    def axes(self, *operands: Operand) -> Axes:
        places, g, kept = self.parts.places(operands)
        roles = {places.q: "q", places.k: "k", places.v: "v", g: "out", kept.out: "out"}
        return _axes(self.parts.join(operands)[0], roles, sorted(name for name, _ in self.summed))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        problem, *rest = self.parts.join(operands)
        return dataclasses.replace(self, parts=Parts.of((_own_heads(problem, parts), *rest))[0])

    def forward(self, backend: Backend, *operands: Operand) -> dict[str, jax.Array]:
        problem, g, kept = self.parts.join(operands)
        wanted, joint = self.result(*operands), _joint(problem, operands)
        gradients = {name: jnp.zeros(x.shape, x.dtype) for name, x in wanted.items()}
        if 0 not in joint + problem.shape:
            wanted = {name: x for name, x in wanted.items() if x.size}
            gradients |= implementation(backend).backward(_opaque(problem), g, kept, joint, wanted)
        for name in wanted.keys() - {"q", "k", "v"}:  # The routines see to those three, which are large.
            gradients[name] = padding.poison(gradients[name], problem.overflow(wanted[name].shape[: len(joint)]))
        return gradients

    def residuals(self, result: Any, *operands: Operand) -> None:
        return None

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        raise NotImplementedError(
            "jbs.attention has no second derivative: for one, write attention with jbs.matmul and jbs.softmax"
        )


def _axes(problem: Problem, operands: dict[int, str], results: list[str]) -> Axes:
    """Finds the last two batch axes, which are the heads, inside the last axis of the arrays of tokens."""
    heads: dict[str, tuple[Axis]] = {"q": ((-2, -1),), "k": ((-2,),), "v": ((-2,),), "out": ((-2, -1),)}
    return Axes(
        operands={place: heads[name] for place, name in operands.items()},
        results={place: heads[name] for place, name in enumerate(results) if name in heads},
        sizes={-2: problem.heads[0], -1: problem.heads[1]},
    )


def _own_heads(problem: Problem, parts: Mapping[Name, int]) -> Problem:
    key_heads, group = divided(problem.heads, parts)
    return dataclasses.replace(problem, heads=(key_heads, group))


def _joint(problem: Problem, operands: Sequence[Operand]) -> tuple[int, ...]:
    """The batch shape of a backward pass, in which `vmap` may have mapped the cotangent alone."""
    return jnp.broadcast_shapes(problem.batch, *(operand.data_batch for operand in operands))


def _opaque(problem: Problem) -> Problem:
    """Hides a constant mask's arrays from XLA, which would take seconds to work out its plan while compiling."""
    hidden = jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if isinstance(x, jax.Array) else x, problem.rule)
    return dataclasses.replace(problem, rule=hidden)
