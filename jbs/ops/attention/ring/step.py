"""One step of the ring: a device's queries against one block of keys and values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import masks
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import Wanted, apply
from jbs.core.sharding_rule import Axes
from jbs.masks.intervals import Interval
from jbs.masks.mask import Mask
from jbs.ops.attention.arguments import Arguments
from jbs.ops.attention.merge import Partial
from jbs.ops.attention.operations import Attention
from jbs.ops.attention.problem import Statistics, Structure
from jbs.ops.attention.scores import ScoreTerms


class Queries(NamedTuple):
    """All that stays on its device."""

    q: jax.Array
    positions: jax.Array
    ids: jax.Array | None
    mask: Mask | None
    terms: ScoreTerms


class Block(NamedTuple):
    """All that goes from device to device."""

    k: Any
    v: Any
    positions: Any
    ids: Any

    def broadcast(self) -> "Block":
        """The block with one batch shape for all its arrays, which a `Parcel` needs."""
        pairs = list(zip(self, TOKEN_AXES, strict=True))
        batch = jnp.broadcast_shapes(*(x.shape[:axis] for x, axis in pairs if x is not None))
        return Block(*(None if x is None else jnp.broadcast_to(x, batch + x.shape[axis:]) for x, axis in pairs))


TOKEN_AXES = Block(-3, -3, -1, -1)


@dataclasses.dataclass(frozen=True)
class Step:
    """Its methods take `arrays`, which are those of the `Queries`."""

    backend: backends.Choice
    precision: Precision
    queries: Structure

    def q(self, arrays: Sequence[jax.Array]) -> jax.Array:
        return self.queries.join(map(Operand, arrays)).q

    def _problem(self, arrays: Sequence[jax.Array], block: Block) -> tuple[Arguments, Structure, list[Operand]]:
        q, positions, ids, mask, terms = self.queries.join(map(Operand, arrays))
        if ids is not None:
            mask = masks.segments(ids, block.ids) if mask is None else mask & masks.segments(ids, block.ids)
        checked = Arguments(q, block.k, block.v, self.precision)
        at = checked.placed(checked.coordinates(0, positions, block.positions))
        rule = jax.tree.map(
            lambda x: dataclasses.replace(x, is_sorted=True) if isinstance(x, Interval) else x,
            checked.rule(mask, False, at),
            is_leaf=lambda x: isinstance(x, Interval),
        )
        return checked, *Structure.of(checked.problem(rule, terms, at))

    @functools.partial(jax.jit, static_argnums=0)
    def attend(self, arrays: Sequence[jax.Array], block: Block) -> Partial:
        checked, structure, operands = self._problem(arrays, block)
        out, lse, residue = apply(Attention(self.backend, structure), *operands)
        lse, residue = (checked.by_token(x)[..., None] for x in (lse, residue))
        return Partial(checked.results(out, lse, block.v.shape[-1], return_lse=False), lse, jnp.exp(residue))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def gradients(
        self, wanted: tuple[bool, ...], arrays: Sequence[jax.Array], block: Block, dout: jax.Array, stats: Statistics
    ) -> tuple[list[Any], list[Any]]:
        """This step's terms in the gradients of the `wanted` ones of `arrays`, and in those of k and v."""

        def attend(chosen: list[Any], k: jax.Array, v: jax.Array) -> jax.Array:
            given = [x if y is None else y for x, y in zip(arrays, chosen, strict=True)]
            _, structure, operands = self._problem(given, block._replace(k=k, v=v))
            return apply(_PartOfAttention(self.backend, structure), *operands, *map(Operand, stats))[0]

        chosen = [x if is_wanted else None for x, is_wanted in zip(arrays, wanted, strict=True)]
        of_arrays, *of_block = jax.vjp(attend, chosen, block.k, block.v)[1](dout)
        return of_arrays, of_block


@dataclasses.dataclass(frozen=True)
class _PartOfAttention(Attention):
    """Attention over some keys, with the gradient that they have in attention over all. Its result is never used.

    The last operands are the `Statistics` of the whole.
    """

    checkpoint_name = None  # type: ignore[assignment]
    function = "ring_attention"

    def axes(self, *operands: Operand) -> Axes:
        axes, out = super().axes(*operands), len(operands) - len(Statistics._fields) + Statistics._fields.index("out")
        return dataclasses.replace(axes, operands={**axes.operands, out: axes.results[0]})

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        stats = Statistics(*(x.data for x in residuals[-len(Statistics._fields) :]))
        return self.gradients(residuals, cotangent[0], stats, wanted)
