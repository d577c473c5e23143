"""Attention's forward and backward passes as `Operation`s, which gives them `vmap`, `grad` and sharding."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes, Axis, Name, divided
from jbs.ops.attention import dispatch
from jbs.ops.attention.merge import log_sum_exp
from jbs.ops.attention.problem import Problem, Statistics, Structure
from jbs.sparse import padding

type Summed = tuple[tuple[str, tuple[int, ...]], ...]  # fields, and the batch axes that their gradients are summed over

_WAY_ROUND = "for one, write attention with jbs.matmul and jbs.softmax"


@dataclasses.dataclass(frozen=True)
class ProblemOperation(Operation):
    """An operation whose operands are the arrays of a `Problem`. Devices may divide its heads."""

    structure: Structure

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, structure=Structure.of(_local_heads(self.structure.join(operands), parts))[0])


@dataclasses.dataclass(frozen=True)
class Attention(ProblemOperation):
    """Computes a `Problem`'s output, its log-sum-exp, and the rounding error of that log-sum-exp (`residue`)."""

    checkpoint_name = "jbs.attention"
    function: ClassVar[str] = "attention"  # the public one

    @staticmethod
    def implementation(backend: Backend) -> dispatch.Implementation:
        return dispatch.implementation(backend)

    def result(self, *operands: Operand) -> Any:
        problem = self.structure.join(operands)
        return problem.output, problem.per_query, problem.per_query

    def axes(self, *operands: Operand) -> Axes:
        indices = self.structure.operand_indices(operands)
        return head_axes(self.structure.join(operands), {indices.q: "q", indices.k: "k", indices.v: "v"}, ["out"])

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        problem = _hide_mask_constants(self.structure.join(operands))
        if problem.shape[1]:
            out, row_max, row_sum = self.implementation(backend).forward(problem)
        else:
            out = jnp.zeros(problem.output.shape, problem.output.dtype)
            row_sum = jnp.ones(problem.per_query.shape, jnp.float32)
            row_max = row_sum * (-jnp.inf if problem.sinks is None else problem.sinks)
        lse, residue = log_sum_exp(row_max, row_sum)
        return out, padding.poison(lse, problem.overflow(problem.batch)), residue

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands, result

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        operands, result = residuals
        stats = Statistics.of(result, cotangent[0], cotangent[1], self.structure.join(operands).heads)
        return self.gradients(operands, cotangent[0], stats, wanted)

    def gradients(
        self, operands: Sequence[Operand], dout: jax.Array, stats: Statistics, wanted: Wanted
    ) -> list[jax.Array | None]:
        problem, indices = self.structure.join(operands), self.structure.operand_indices(operands)
        index_of = indices.differentiable
        batches = {name: batch for name, index in index_of.items() if (batch := wanted[index]) is not None}
        gradients = {}
        if batches.pop("sinks", None) is not None:
            gradients["sinks"] = -(jnp.exp(problem.sinks - stats.lse - stats.residue) * stats.delta).sum(
                -1, keepdims=True
            )
        if batches:
            summed = tuple((name, summed_axes(batch, problem.batch)) for name, batch in batches.items())
            structure, inputs = Structure.of((problem, dout, stats))
            gradients |= apply(self.backward_pass(structure, summed), *inputs)
        by_index = {index_of[name]: gradient for name, gradient in gradients.items()}
        return [by_index.get(index) for index in range(len(operands))]

    def backward_pass(self, structure: Structure, summed: Summed) -> Operation:
        return AttentionGradients(self.backend, type(self), structure, summed)

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> Any:
        raise NotImplementedError(
            f"jbs.{self.function} has no forward-mode derivative, which jvp, jacfwd and hessian need: {_WAY_ROUND}"
        )


@dataclasses.dataclass(frozen=True)
class AttentionGradients(Operation):
    """The gradients of some fields of a `Problem`, given the output's cotangent and the `Statistics`."""

    of: type[Attention]
    structure: Structure
    summed: Summed

    def result(self, *operands: Operand) -> dict[str, jax.ShapeDtypeStruct]:
        problem = self.structure.join(operands)[0]
        joint = backward_batch(problem, operands)

        def like(data: Any, axes: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(after_summing(joint, axes) + data.shape[len(joint) :], data.dtype)

        return {name: like(problem.differentiable[name], axes) for name, axes in self.summed}

    def axes(self, *operands: Operand) -> Axes:
        indices, dout, stats = self.structure.operand_indices(operands)
        roles = {indices.q: "q", indices.k: "k", indices.v: "v", dout: "out", stats.out: "out"}
        return head_axes(self.structure.join(operands)[0], roles, sorted(name for name, _ in self.summed))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        problem, *rest = self.structure.join(operands)
        return dataclasses.replace(self, structure=Structure.of((_local_heads(problem, parts), *rest))[0])

    def forward(self, backend: Backend, *operands: Operand) -> dict[str, jax.Array]:
        problem, dout, stats = self.structure.join(operands)
        wanted, joint = self.result(*operands), backward_batch(problem, operands)
        gradients = {name: jnp.zeros(x.shape, x.dtype) for name, x in wanted.items()}
        if 0 not in joint + problem.shape:
            wanted = {name: x for name, x in wanted.items() if x.size}
            implementation = self.of.implementation(backend)
            gradients |= implementation.backward(_hide_mask_constants(problem), dout, stats, joint, wanted)
        for name in wanted.keys() - {"q", "k", "v"}:  # The backends mark overflow in those three, which are large.
            gradients[name] = padding.poison(gradients[name], problem.overflow(wanted[name].shape[: len(joint)]))
        return gradients

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return None

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        raise NotImplementedError(f"jbs.{self.of.function} has no second derivative: {_WAY_ROUND}")

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> Any:
        return self.backward(residuals, None, ())


def head_axes(problem: Problem, operands: dict[int, str], results: list[str]) -> Axes:
    """The axes that devices can divide.

    The heads, batch axes -2 and -1, lie inside the last axis of q, k, v and out.
    """
    heads: dict[str, tuple[Axis]] = {"q": ((-2, -1),), "k": ((-2,),), "v": ((-2,),), "out": ((-2, -1),)}
    return Axes(
        operands={index: heads[name] for index, name in operands.items()},
        results={index: heads[name] for index, name in enumerate(results) if name in heads},
        sizes={-2: problem.heads[0], -1: problem.heads[1]},
    )


def _local_heads(problem: Problem, parts: Mapping[Name, int]) -> Problem:
    """The problem with the numbers of heads that one device holds."""
    key_heads, group = divided(problem.heads, parts)
    return dataclasses.replace(problem, heads=(key_heads, group))


def backward_batch(problem: Problem, operands: Sequence[Operand]) -> tuple[int, ...]:
    """The batch shape of a backward pass, in which `vmap` may have mapped the cotangent alone."""
    return jnp.broadcast_shapes(problem.batch, *(operand.data_batch for operand in operands))


def _hide_mask_constants(problem: Problem) -> Problem:
    """Hides a constant mask's arrays from XLA, which would spend seconds constant-folding the plan."""
    hidden = jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if isinstance(x, jax.Array) else x, problem.rule)
    return dataclasses.replace(problem, rule=hidden)
