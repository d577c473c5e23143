"""The checked arguments of `selected_attention` and of `top_keys`, in the form that every backend takes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.ops.attention.problem import Problem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupProblem(Problem):
    """A problem whose rule is the same for all the heads of a group. Its scores are only scaled, by any number."""

    traced_scale: Any  # float32 [..., 1, 1], a factor beside `scale`, or None

    @property
    def differentiable(self) -> dict[str, Any]:
        return super().differentiable | ({} if self.traced_scale is None else {"scale": self.traced_scale})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SelectedProblem(GroupProblem):
    """`v` is None if the values are the keys' first channels."""

    indices: Any  # int32 [..., K or 1, 1, T, n], as the caller gave them
    block: int = dataclasses.field(metadata={"static": True})
    value_size: int = dataclasses.field(metadata={"static": True})

    @property
    def head_dim_v(self) -> int:
        return self.value_size


@dataclasses.dataclass(frozen=True)
class Pooling:
    """Row `c` of the scored array stands for `span` keys from `c * stride`, and blocks of `block` keys are chosen."""

    block: int
    stride: int
    span: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoringProblem(GroupProblem):
    """`k` has the rows that are scored, while the rule's columns are the keys that those stand for. `v` is None."""

    weights: Any  # float32 [..., K, G, 1, T], or None
    lse: Any  # the same
    offsets: Any  # int32 [..., 1, 1], the first query's position
    relu: bool = dataclasses.field(metadata={"static": True})
    pooling: Pooling = dataclasses.field(metadata={"static": True})
    count: int = dataclasses.field(metadata={"static": True})  # the blocks that each token keeps
    first: int = dataclasses.field(metadata={"static": True})  # how many of those are the first blocks
    local: int = dataclasses.field(metadata={"static": True})  # and how many end at the token's own

    @property
    def head_dim_v(self) -> int:
        return self.head_dim

    @property
    def indices(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch[:-1], 1, self.shape[0], self.count), jnp.int32)
