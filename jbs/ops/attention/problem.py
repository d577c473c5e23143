"""Problem: the one form in which attention is handed to a backend.

Every array has two axes after its batch axes. The batch axes end in `(K, G)`: the key heads, and the
query heads of each. `q`, `k`, `v` and the output have `(1, 1)` there, and keep their heads inside their
last axis, so that they are read where they lie.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand, joint_batch
from jbs.masks.rule import Rule
from jbs.sparse import padding
from jbs.sparse.layout import Layout

# The fields that have a gradient.
DIFFERENTIABLE = ("q", "k", "v", "scale", "softcap", "slopes", "sinks", "bias", "logits")

type Shapes = dict[str, jax.ShapeDtypeStruct]


class Distances(NamedTuple):
    """One relative embedding: it adds column `clip(q position - key position, low, high) - low` of its logits."""

    rows: jax.Array  # int32 [..., 2, T]: each query's position, and whether it is valid
    columns: jax.Array  # int32 [..., 2, S]
    low: int
    high: int


class Statistics(NamedTuple):
    """What the backward pass needs of each query, as float32 `[..., K, G, 1, T]`.

    A weight is `exp(score - lse - residue)`, and a score's gradient is `weight * (weight's gradient - mean)`.
    """

    lse: jax.Array  # +inf if the query sees no key
    mean: jax.Array
    residue: jax.Array  # what rounding took from `lse`, which a bias or a distance can make huge
    # What the mean is made from, for a kernel that makes it on the way. XLA then drops the one above.
    out: jax.Array  # in the shape of `Problem.output`
    to_lse: jax.Array  # the cotangent of the log-sum-exp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of attention. None means that a feature is off."""

    q: Any  # [..., 1, 1, T, K * G * H]
    k: Any  # [..., 1, 1, S, K * H]
    v: Any  # [..., 1, 1, S, K * Hv]
    rule: Rule
    scale: Any  # a float, or like the next three, float32 [..., 1, 1]
    softcap: Any
    slopes: Any
    sinks: Any
    offset: Any  # int32 [..., 1, 1], for the slopes; the rule has it built in
    bias: Operand | None  # dense or sparse; a dense one may have a single row or column
    logits: Any  # float32 [..., T, R]: each query times the tables of all the `distances`, side by side
    distances: tuple[Distances, ...]
    seeds: Any  # uint32 [..., 1, 2], for dropout
    heads: Pair = dataclasses.field(metadata={"static": True})
    dropout_rate: float = dataclasses.field(metadata={"static": True})
    precision: Precision = dataclasses.field(metadata={"static": True})
    reproducible: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Pair:
        return self.rule.shape

    @property
    def size(self) -> int:
        return self.k.shape[-1] // self.heads[0]

    @property
    def value_size(self) -> int:
        return self.v.shape[-1] // self.heads[0]

    @property
    def batch(self) -> Shape:
        """`[..., K, G]`."""
        return np.broadcast_shapes(joint_batch(*Parts.of(self)[1]), self.heads)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        width = self.heads[0] * self.heads[1] * self.value_size
        return jax.ShapeDtypeStruct((*self.batch[:-2], 1, 1, self.shape[0], width), self.q.dtype)

    @property
    def per_query(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch, 1, self.shape[0]), jnp.float32)

    @property
    def layouts(self) -> list[Layout]:
        """Those of the mask and of the bias."""
        return self.rule.layouts + ([self.bias.pattern] if self.bias is not None and self.bias.is_sparse else [])

    @property
    def is_plain(self) -> bool:
        """Whether a score is only a product times a positive constant."""
        others = (self.softcap, self.slopes, self.bias, self.logits)
        return isinstance(self.scale, float) and self.scale > 0 and all(x is None for x in others)

    @property
    def first_logits(self) -> list[int]:
        """The column at which the logits of each of the `distances` start."""
        return list(itertools.accumulate((one.high - one.low + 1 for one in self.distances), initial=0))[:-1]

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its 32 random bits, as an integer, are at least this."""
        return min(round(self.dropout_rate * 2**32), 2**32 - 1)

    def data(self, name: str) -> Any:
        """One of the `DIFFERENTIABLE` fields as an array, a float or None."""
        value = getattr(self, name)
        return value.data if isinstance(value, Operand) else value

    def overflow(self, batch: Shape) -> jax.Array | None:
        """For each matrix of a result, nonzero if it draws on a mask or bias that has overflowed. None if none can."""
        of_bias = [] if self.bias is None else padding.overflow_flags(self.bias.layout)
        return padding.any_flag(batch, self.rule.overflow + of_bias)


@dataclasses.dataclass(frozen=True)
class Parts:
    """The static side of a pytree that is passed to an operation as `Operand`s: its structure and its numbers."""

    tree: Any
    leaves: tuple[Any, ...]  # a number, or the type that the next operand stands for

    @classmethod
    def of(cls, value: Any) -> tuple[Parts, list[Operand]]:
        leaves, tree = jax.tree.flatten(value, is_leaf=lambda part: isinstance(part, Operand | Layout))
        kinds: list[Any] = []
        operands = []
        for leaf in leaves:
            if isinstance(leaf, int | float):
                kinds.append(leaf)
            else:
                kind = Operand if isinstance(leaf, Operand) else Layout if isinstance(leaf, Layout) else jax.Array
                kinds.append(kind)
                operands.append({Operand: leaf, Layout: Operand(None, leaf)}.get(kind, Operand(leaf)))
        return cls(tree, tuple(kinds)), operands

    def places(self, operands: Sequence[Operand]) -> Any:
        """The pytree, with each operand's place for its data."""
        return self.join(map(Operand, range(len(operands))))

    def join(self, operands: Any) -> Any:
        remaining = iter(operands)

        def leaf(kind: Any) -> Any:
            if isinstance(kind, int | float):
                return kind
            operand = next(remaining)
            return operand if kind is Operand else operand.layout if kind is Layout else operand.data

        return self.tree.unflatten(map(leaf, self.leaves))
