"""`Problem`: the checked arguments of attention, in the one form that every backend takes.

Every array has two axes after its batch axes. The batch axes end in the GQA axes `(K, G)`: the key heads, and the query
heads for each. `q`, `k`, `v` and the output have `(1, 1)` there and keep their heads inside their last axis, so that
the kernels read them in place, without a transpose.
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
DIFFERENTIABLE = ("q", "k", "v", "scale", "softcap", "slopes", "sinks", "bias", "relative_scores")

type Shapes = dict[str, jax.ShapeDtypeStruct]


class Distances(NamedTuple):
    """One relative embedding. It adds column `clip(q position - key position, low, high) - low` of its scores."""

    rows: jax.Array  # int32 [..., 2, T]: each query's position, and whether it is valid
    columns: jax.Array  # int32 [..., 2, S]
    low: int
    high: int


class Statistics(NamedTuple):
    """The softmax statistics that the backward pass needs for each query, as float32 `[..., K, G, 1, T]`.

    A weight is `exp(score - lse - residue)`, and a score's gradient is `weight * (weight's gradient - delta)`.
    """

    lse: jax.Array  # +inf if the query sees no key
    delta: jax.Array  # sum(out * dout) - dlse
    residue: jax.Array  # the rounding error of `lse`, which matters when a bias or a distance makes `lse` huge
    # The inputs of `delta`, for a kernel that computes it itself. XLA then drops the unused `delta` above.
    out: jax.Array  # in the shape of `Problem.output`
    dlse: jax.Array  # the cotangent of the log-sum-exp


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
    relative_scores: Any  # float32 [..., T, R]: each query times the tables of all the `distances`, side by side
    distances: tuple[Distances, ...]
    seeds: Any  # uint32 [..., 1, 2], for dropout
    heads: Pair = dataclasses.field(metadata={"static": True})  # (K, G)
    dropout_rate: float = dataclasses.field(metadata={"static": True})
    precision: Precision = dataclasses.field(metadata={"static": True})
    reproducible: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Pair:
        return self.rule.shape

    @property
    def head_dim(self) -> int:
        return self.k.shape[-1] // self.heads[0]

    @property
    def head_dim_v(self) -> int:
        return self.v.shape[-1] // self.heads[0]

    @property
    def batch(self) -> Shape:
        """The batch shape `[..., K, G]` that all the arrays broadcast to."""
        return np.broadcast_shapes(joint_batch(*Structure.of(self)[1]), self.heads)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        width = self.heads[0] * self.heads[1] * self.head_dim_v
        return jax.ShapeDtypeStruct((*self.batch[:-2], 1, 1, self.shape[0], width), self.q.dtype)

    @property
    def per_query(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch, 1, self.shape[0]), jnp.float32)

    @property
    def layouts(self) -> list[Layout]:
        """The layouts of the mask and of a sparse bias."""
        return self.rule.layouts + ([self.bias.pattern] if self.bias is not None and self.bias.is_sparse else [])

    @property
    def is_scale_only(self) -> bool:
        """Whether a score is only `q . k` times a positive constant, with no other modifier."""
        others = (self.softcap, self.slopes, self.bias, self.relative_scores)
        return isinstance(self.scale, float) and self.scale > 0 and all(x is None for x in others)

    @property
    def relative_starts(self) -> list[int]:
        """The column of `relative_scores` at which each of the `distances` starts."""
        return list(
            itertools.accumulate((embedding.high - embedding.low + 1 for embedding in self.distances), initial=0)
        )[:-1]

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its 32 random bits, as an integer, are at least this."""
        return min(round(self.dropout_rate * 2**32), 2**32 - 1)

    def data(self, name: str) -> Any:
        """One of the `DIFFERENTIABLE` fields as an array, a float or None."""
        value = getattr(self, name)
        return value.data if isinstance(value, Operand) else value

    def overflow(self, batch: Shape) -> jax.Array | None:
        """A flag for each matrix of a result, set if its mask or bias has overflowed. None if neither can."""
        of_bias = [] if self.bias is None else padding.overflow_flags(self.bias.layout)
        return padding.any_flag(batch, self.rule.overflow + of_bias)


@dataclasses.dataclass(frozen=True)
class Structure:
    """The static part of a pytree whose arrays are passed to an `Operation` as `Operand`s.

    `of` splits a pytree into this and its operands, and `join` puts it together again. Python numbers stay static.
    """

    tree: Any
    leaves: tuple[Any, ...]  # each a Python number, or the type that the next operand stands for

    @classmethod
    def of(cls, value: Any) -> tuple[Structure, list[Operand]]:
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

    def operand_indices(self, operands: Sequence[Operand]) -> Any:
        """The pytree with each array replaced by the index of its operand."""
        return self.join(map(Operand, range(len(operands))))

    def join(self, operands: Any) -> Any:
        remaining = iter(operands)

        def leaf(kind: Any) -> Any:
            if isinstance(kind, int | float):
                return kind
            operand = next(remaining)
            return operand if kind is Operand else operand.layout if kind is Layout else operand.data

        return self.tree.unflatten(map(leaf, self.leaves))
