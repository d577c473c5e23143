"""`Ring`: the hops that the keys and values make, and the chunks in which the backward pass sends them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from jbs.base.checks import Pair
from jbs.base.sharding import MeshAxes
from jbs.ops.attention.ring.parcel import Parcel

# Each chunk adds passes over the queries' gradient, which the arithmetic on this many keys hides.
_LEAST_CHUNK = 16384
_MOST_CHUNKS = 4


class Leg(NamedTuple):
    direction: int  # 1 if a device sends to the next one, and -1 if to the one before
    hops: int


@dataclasses.dataclass(frozen=True)
class Ring:
    axes: MeshAxes
    size: int
    legs: tuple[Leg, ...]  # They bring each device every other block that it may see, and none twice.

    @classmethod
    def of(cls, axes: MeshAxes, seen: Pair) -> Self:
        """`seen` says how many devices before and after its own a query may see."""
        size = jax.lax.axis_size(axes)
        before, after = seen if sum(seen) < size - 1 else (size - 1, 0)
        return cls(axes, size, tuple(leg for leg in (Leg(1, before), Leg(-1, after)) if leg.hops))

    def shift(self, parcel: Parcel, distance: int) -> Parcel:
        """Sends a parcel to the device that is `distance` further on. Its few integers go first."""
        # JAX permutes only along axes in the mesh's order, so the ring's devices are numbered in that order.
        names = jax.sharding.get_abstract_mesh().axis_names
        axes = tuple(sorted(self.axes, key=(*names, *self.axes).index))
        numbers = np.arange(self.size).reshape([jax.lax.axis_size(axis) for axis in axes])
        ring = numbers.transpose([axes.index(axis) for axis in self.axes]).ravel()
        pairs = list(zip(ring.tolist(), np.roll(ring, -distance).tolist(), strict=True))
        integers, words = jax.lax.optimization_barrier((jax.lax.ppermute(parcel.integers, axes, pairs), parcel.words))
        return dataclasses.replace(parcel, words=jax.lax.ppermute(words, axes, pairs), integers=integers)

    def chunks(self, length: int) -> int:
        """Into how many chunks the backward pass cuts a block. Each has an equal piece of both its halves."""
        most = min(length // _LEAST_CHUNK, _MOST_CHUNKS) if self.legs else 1
        return max((n for n in range(2, most + 1) if length % (2 * n) == 0), default=1)


def repeated[State](count: int, step: Callable[[State], State], state: State, *, unroll: int = 1) -> State:
    """Applies a step that many times. It makes no loop of one trip, which `jbs.launch.buffers` cannot see through."""

    def steps(count: int, state: State) -> State:
        return functools.reduce(lambda x, _: step(x), range(count), state)

    if count < 2 * unroll:
        return steps(count, state)
    return steps(count % unroll, jax.lax.fori_loop(0, count // unroll, lambda _, x: steps(unroll, x), state))
