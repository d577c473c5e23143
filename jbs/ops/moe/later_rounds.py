"""A loop with a traced number of rounds that has derivatives, for the assignments that the first rounds leave.

JAX cannot transpose such a loop. So the backward pass is a loop of its own, which computes each round again and keeps
nothing from one round to the next but the sums.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jbs.base.sharding import MeshAxes
from jbs.core.linear import Arrays, LinearMap, active_tangents


def sum_of_rounds(
    fn: Callable[..., tuple[jax.Array, jax.Array]], axes: MeshAxes, experts: jax.Array, *arguments: Any
) -> jax.Array:
    """Repeats `term, experts = fn(experts, *arguments)` until no device along `axes` has an expert left.

    Returns the float32 sum of the terms, which are shaped like the first argument.
    """
    closed = jax.make_jaxpr(fn)(experts, *arguments)
    if closed.consts:  # The gradient of what `fn` closes over is summed in each round, across all the devices.
        axes += tuple(sorted(jax.typeof(experts).manual_axis_type.varying - set(axes)))
    rounds = _Rounds(closed.jaxpr, axes)
    return _summed(rounds, experts, *jax.tree.leaves(arguments), *closed.consts)


@dataclasses.dataclass(frozen=True)
class _Rounds(LinearMap):
    """The derivative of the sum. The constants are the experts and the arrays, and the inputs are some tangents."""

    jaxpr: Jaxpr
    axes: MeshAxes
    active: tuple[int, ...] = ()  # the arrays that have a tangent

    def one(self, experts: jax.Array, arrays: Arrays, *replacements: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One round, with `replacements` for the active arrays."""
        given, count = dict(zip(self.active, replacements, strict=True)), len(self.jaxpr.invars) - 1
        arrays = [given.get(number, x) for number, x in enumerate(arrays)]
        term, left = jax.core.eval_jaxpr(self.jaxpr, arrays[count:], experts, *arrays[:count])
        return term, left

    def loop(self, terms: Callable[[jax.Array], tuple[Arrays, jax.Array]], experts: jax.Array, like: Arrays) -> Arrays:
        """Sums the `terms(experts)`, which also gives the experts that are left."""

        def state(experts: jax.Array, sums: Arrays) -> Any:
            return jax.lax.pmax(experts.max(), self.axes) >= 0, experts, sums

        def step(previous: Any) -> Any:
            found, left = terms(previous[1])
            return state(left, [x + y.astype(jnp.float32) for x, y in zip(previous[2], found, strict=True)])

        zeros = [jnp.zeros_like(x, jnp.float32) for x in like]
        return jax.lax.while_loop(lambda x: x[0], step, state(experts, zeros))[2]

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        experts, *arrays = constants

        def terms(experts: jax.Array) -> tuple[Arrays, jax.Array]:
            one = functools.partial(self.one, experts, arrays)
            _, tangent, left = jax.jvp(one, [arrays[n] for n in self.active], list(inputs), has_aux=True)
            return [tangent], left

        return self.loop(terms, experts, arrays[:1])

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Arrays:
        experts, *arrays = constants
        primals = [arrays[n] for n in self.active]

        def terms(experts: jax.Array) -> tuple[Arrays, jax.Array]:
            term, pullback, left = jax.vjp(functools.partial(self.one, experts, arrays), *primals, has_aux=True)
            return pullback(cotangents[0].astype(term.dtype)), left

        return [x.astype(like.dtype) for x, like in zip(self.loop(terms, experts, primals), primals, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(rounds: _Rounds, experts: jax.Array, *arrays: jax.Array) -> jax.Array:
    def terms(experts: jax.Array) -> tuple[Arrays, jax.Array]:
        term, left = rounds.one(experts, arrays)
        return [term], left

    return rounds.loop(terms, experts, arrays[:1])[0]


@functools.partial(_summed.defjvp, symbolic_zeros=True)
def _summed_jvp(rounds: _Rounds, primals: Arrays, tangents: Any) -> tuple[jax.Array, jax.Array]:
    active = active_tangents(tangents[1:])
    total, derivative = _summed(rounds, *primals), dataclasses.replace(rounds, active=tuple(active))
    return total, derivative(primals, [*active.values()], [jax.typeof(total)])[0]
