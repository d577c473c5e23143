"""Expert parallelism: sends tokens to the devices that hold their experts, and their outputs back, with all-to-all.

A token goes once to each device that holds any of its experts. The first rounds of the exchange together have room for
slightly more than even routing needs. Whatever does not fit goes in as many later rounds as it takes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jbs.base import sharding
from jbs.base.sharding import MeshAxes
from jbs.core.backends import Choice
from jbs.core.linear import Arrays, LinearMap
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import apply
from jbs.ops.embedding.operations import ABSENT, Lookup
from jbs.ops.moe.later_rounds import sum_of_rounds
from jbs.ops.moe.routing import bags_of
from jbs.ops.moe.sort import is_expert

_SLACK, _DEVIATIONS = 1.125, 4  # The first rounds' room is the mean times the one, plus so many standard deviations.
_MOST_ROUNDS, _LEAST_ROUND = 4, 32768  # That room is divided among rounds of at least so many assignments.
# Up to this many assignments on a device, as in decoding, one round has room for any routing. The GPU then need
# not wait for the host to learn that there is no second.
_FEW = 512

# Runs a device's experts on `(x, experts, weights, parameters)`, given the most assignments that name one.
type Local = Callable[[jax.Array, jax.Array, jax.Array, Any, int], jax.Array]


class Capacity(NamedTuple):
    """The most that one device sends to another in a round."""

    tokens: int
    assignments: int

    @classmethod
    def first(cls, tokens: int, k: int, devices: int, experts: int) -> Self:
        """`experts` is their number on each device."""
        if tokens * k <= _FEW:
            return cls(tokens, tokens * k)
        misses = math.prod(max(1 - experts / max(devices * experts - n, 1), 0) for n in range(k))
        means = tokens * (1 - misses), tokens * k / devices
        room = [math.ceil(_SLACK * mean + _DEVIATIONS * math.sqrt(mean)) for mean in means]
        return cls(min(room[0], tokens), min(max(room[1], k), tokens * k))

    def part(self, count: int, k: int) -> Self:
        """The room of one of `count` rounds. One token always fits, so every round makes progress."""
        return type(self)(-(-self.tokens // count), max(-(-self.assignments // count), k))


@dataclasses.dataclass(frozen=True)
class Exchange:
    backend: Choice
    axes: MeshAxes
    experts: int  # on each device
    local: Local

    def __call__(self, x: jax.Array, experts: jax.Array, weights: jax.Array, parameters: Any) -> jax.Array:
        """Takes `[T, D]` tokens, and `[T, k]` global experts and float32 weights."""
        (tokens, k), devices = experts.shape, jax.lax.axis_size(self.axes)
        is_valid = is_expert(experts, devices * self.experts)
        # A cast inside the later rounds would sum a gradient there, across devices that make other numbers of rounds.
        experts, x, *others = sharding.varying_along(
            self.axes, (jnp.where(is_valid, experts, -1), x, jnp.where(is_valid, weights, 0), parameters)
        )
        capacity = Capacity.first(tokens, k, devices, self.experts)
        if capacity == (tokens, tokens * k):
            return self._round(capacity, experts, x, *others)[0]
        count = min(max(tokens * k // _LEAST_ROUND, 1), _MOST_ROUNDS)
        y, left, x = self._pipeline(count, capacity.part(count, k), experts, x, *others)
        later = functools.partial(self._round, capacity.part(_MOST_ROUNDS, k))
        return (y + sum_of_rounds(later, self.axes, left, x, *others)).astype(x.dtype)

    def _pipeline(
        self, count: int, capacity: Capacity, experts: jax.Array, x: jax.Array, weights: jax.Array, parameters: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Makes `count` rounds. While one is computed, the next one is sent and the one before comes back.

        Returns their float32 sum, the experts that are left, and an `x` that is ready only when they have ended.
        """
        links: list[Arrays] = []
        terms: list[jax.Array] = []
        received = outputs = None
        for step in range(count + 2):
            if outputs is not None:
                terms.append(self._returned(links.pop(0), outputs, len(x)))
            outputs = None if received is None else self._computed(capacity, received, parameters)
            received = None
            if step < count:
                link, received, experts = self._sent(capacity, experts, x, weights)
                links.append(link)
            # XLA would start all the rounds at once, in both passes, and hold all their arrays.
            terms, outputs, received, x = jax.lax.optimization_barrier((terms, outputs, received, x))
        return functools.reduce(jnp.add, (term.astype(jnp.float32) for term in terms)), experts, x

    def _round(
        self, capacity: Capacity, experts: jax.Array, x: jax.Array, weights: jax.Array, parameters: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The sum of the outputs for the assignments that fit, and `experts` with -1 in their place."""
        links, received, left = self._sent(capacity, experts, x, weights)
        return self._returned(links, self._computed(capacity, received, parameters), len(x)), left

    def _sent(
        self, capacity: Capacity, experts: jax.Array, x: jax.Array, weights: jax.Array
    ) -> tuple[Arrays, Arrays, jax.Array]:
        """The constants of `_Copies`, the tokens that arrive with their experts and weights, and the experts left."""
        slots = self._slots(capacity, experts)
        # Of a token's assignments to one device, the first stands for all.
        is_repeated = jnp.tril(slots[:, :, None] == slots[:, None, :], -1).any(-1)
        own_slots, size = jnp.where(is_repeated, -1, slots), jax.lax.axis_size(self.axes) * capacity.tokens
        numbers = jax.lax.broadcasted_iota(jnp.int32, slots.shape, 0)
        tokens = jnp.full(size, len(x), jnp.int32).at[own_slots].set(numbers, mode="drop", wrap_negative_indices=False)
        links, copies = (tokens, own_slots.ravel()), _Copies(self.backend, len(x))
        # The receiver's experts get the numbers from 0. Those of other devices are then out of its range.
        chosen = self._swapped(experts.at[tokens].get(mode="fill", fill_value=-1))
        chosen -= jax.lax.axis_index(self.axes) * self.experts
        x, weights = (self._swapped(copies(links, [each])[0]) for each in (x, weights))
        return links, (x, chosen, weights), jnp.where(slots < 0, experts, -1)

    def _computed(self, capacity: Capacity, received: Arrays, parameters: Any) -> jax.Array:
        x, experts, weights = received
        return self.local(x, experts, weights, parameters, jax.lax.axis_size(self.axes) * capacity.assignments)

    def _returned(self, links: Arrays, outputs: jax.Array, tokens: int) -> jax.Array:
        return _Copies(self.backend, tokens, sums=True)(links, [self._swapped(outputs)])[0]

    def _swapped(self, x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, self.axes, 0, 0, tiled=True)

    def _slots(self, capacity: Capacity, experts: jax.Array) -> jax.Array:
        """For each of the `[T, k]` assignments, where its token lies in the buffer to send, or -1 if it must wait."""
        numbers = jnp.arange(jax.lax.axis_size(self.axes), dtype=jnp.int32)[:, None, None]
        is_owner = experts[None] // self.experts == numbers
        counts = is_owner.sum(-1, keepdims=True, dtype=jnp.int32)
        tokens, assignments = (jnp.cumsum(x, axis=1) for x in (jnp.minimum(counts, 1), counts))
        fits = (tokens <= capacity.tokens) & (assignments <= capacity.assignments)
        return jnp.where(is_owner & fits, numbers * capacity.tokens + tokens - 1, -1).max(0)


@dataclasses.dataclass(frozen=True)
class _Copies(LinearMap):
    """Copies each token to its slots or, if it `sums`, adds up each token's slots in a fixed order.

    The constants are each slot's token and each token's slots.
    """

    backend: Choice
    tokens: int
    sums: bool = False

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        (tokens, slots), (x,) = constants, inputs
        if not self.sums:
            return [x.at[tokens].get(mode="fill", fill_value=0)]
        plan, offsets = bags_of(x, slots, self.tokens)
        return [
            apply(Lookup(self.backend, plan, x.dtype), Vectors(slots), Vectors(offsets), ABSENT, ABSENT, Operand(x))
        ]

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Arrays:
        return dataclasses.replace(self, sums=not self.sums)(constants, cotangents)
