"""`Problem`: the checked arguments of attention, in the one form that every backend takes.

Every array has two axes after its batch axes. The batch axes end in the GQA axes `(K, G)`: the key heads, and the query
heads for each. `q`, `k`, `v` and the output have `(1, 1)` there and keep their heads inside their last axis, so that
the kernels read them in place, without a transpose.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand, joint_batch
from jbs.expressions.program import Function
from jbs.masks.rule import Rule
from jbs.sparse import padding
from jbs.sparse.layout import Layout

type Shapes = dict[str, jax.ShapeDtypeStruct]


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

    @classmethod
    def of(cls, result: Sequence[jax.Array], dout: jax.Array, dlse: jax.Array, heads: Pair) -> Statistics:
        """`result` is the forward pass's output, log-sum-exp and residue."""
        out, lse, residue = result
        shape = (*out.shape[:-4], out.shape[-2], *heads, out.shape[-1] // max(heads[0] * heads[1], 1))
        # With sinks, only an output of 0 shows that a query sees no key, and its cotangent may be NaN.
        weighted = jnp.where(out == 0, 0, out.astype(jnp.float32) * dout.astype(jnp.float32))
        delta, is_empty = weighted.reshape(shape).sum(-1), lse == -jnp.inf
        delta = jnp.where(is_empty, 0, jnp.moveaxis(delta, -3, -1)[..., None, :] - dlse)
        return cls(jnp.where(is_empty, jnp.inf, lse), delta, residue, out, dlse)


type Cotangent = tuple[jax.Array, Statistics]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """The arguments of attention. None means that a feature is off."""

    q: Any  # [..., 1, 1, T, K * G * H]
    k: Any  # [..., 1, 1, S, K * H]
    v: Any  # [..., 1, 1, S, K * Hv]
    rule: Rule
    score: Function | None = None  # of `q . k`, which None stands for. It holds every option that changes a score.
    dropout: Function | None = None  # whether a weight is kept
    sinks: Any = None  # float32 [..., 1, 1]
    scale: float = dataclasses.field(metadata={"static": True})  # positive. A score is this times `score`.
    heads: Pair = dataclasses.field(metadata={"static": True})  # (K, G)
    dropout_rate: float = dataclasses.field(default=0.0, metadata={"static": True})
    precision: Precision = dataclasses.field(metadata={"static": True})
    reproducible: bool = dataclasses.field(default=True, metadata={"static": True})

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
    def by_head(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        key_heads = self.heads[0], 1
        return by_head(self.q, self.heads), by_head(self.k, key_heads), by_head(self.v, key_heads)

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
        return self.rule.layouts + self._bias_layouts

    @property
    def _bias_layouts(self) -> list[Layout]:
        return [x.pattern for x in (self.score.arrays if self.score else ()) if isinstance(x, Operand)]

    @property
    def score_arrays(self) -> dict[str, int]:
        """A name for each floating array of the score function, and its number there."""
        return {
            f"score {node.value}": node.value
            for node in (self.score.program.reads if self.score else ())
            if node.is_float
        }

    @property
    def differentiable(self) -> dict[str, Any]:
        """The arrays that have a gradient, by name."""
        arrays = {name: self.score.arrays[n] for name, n in self.score_arrays.items()} if self.score else {}
        arrays |= {"q": self.q, "k": self.k, "v": self.v, "sinks": self.sinks}
        return {name: x.data if isinstance(x, Operand) else x for name, x in arrays.items() if x is not None}

    def overflow(self, batch: Shape) -> jax.Array | None:
        """A flag for each matrix of a result, set if its mask or bias has overflowed. None if neither can."""
        return padding.any_flag(batch, self.rule.overflow + padding.overflow_flags(*self._bias_layouts))


def fold_heads(x: jax.Array) -> jax.Array:
    """Reshapes `[..., tokens, heads, head_dim]` to a `Problem`'s `[..., 1, 1, tokens, heads * head_dim]`."""
    return jnp.expand_dims(jax.lax.collapse(x, -2), (-4, -3))


def by_head(x: jax.Array, heads: Pair) -> jax.Array:
    """A `Problem`'s q, k, v or output as `[..., K, G or 1, tokens, head_dim]`."""
    return jnp.moveaxis(x.reshape((*x.shape[:-4], x.shape[-2], *heads, x.shape[-1] // (heads[0] * heads[1]))), -4, -2)


def by_token(x: jax.Array) -> jax.Array:
    """Undoes `by_head`."""
    return fold_heads(jax.lax.collapse(jnp.moveaxis(x, -2, -4), -3, -1))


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
