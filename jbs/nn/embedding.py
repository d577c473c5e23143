"""An embedding table that is read in bags."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks
from jbs.embedding.lookups import check_mode, embedding_bag

_UNIT_ROWS = initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)  # that of `nnx.Embed`


class EmbeddingBag(nnx.Module):
    """`jbs.embedding_bag` on a table of its own. Its gradient is dense, as Optax expects.

    Args:
        num_embeddings: The rows of the table.
        features: Their width.
        mode: "sum" or "mean".
        dtype: Of the result. By default, `param_dtype`. The table is never converted.
        param_dtype: Of the table.
        embedding_init: For the table. By default, normal with a variance of `1 / features`.
        rngs: Its `params` stream is used.
        embedding_metadata: For the Param, such as its sharding.

    Attributes:
        embedding: A Param, `[num_embeddings, features]`.

    Example:
        >>> bag = jbs.nn.EmbeddingBag(1000, 8, mode="mean", rngs=nnx.Rngs(0))
        >>> bag(jnp.array([3, 14, 159]), jnp.array([0, 2, 3])).shape
        (2, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: str = "sum",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _UNIT_ROWS,
        rngs: nnx.Rngs,
        embedding_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        check_mode(mode)
        self.num_embeddings = checks.count("num_embeddings", num_embeddings)
        self.features = checks.count("features", features)
        self.mode, self.dtype, self.param_dtype = mode, dtype, param_dtype
        table = embedding_init(rngs.params(), (num_embeddings, features), param_dtype)
        self.embedding = nnx.Param(table, **(embedding_metadata or {}))

    def __call__(self, indices: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None = None) -> jax.Array:
        """`[..., bags, features]`, from `[..., N]` indices and weights, and `[..., bags + 1]` offsets."""
        bags = embedding_bag(self.embedding[...], indices, offsets, weights=weights, mode=self.mode)
        return bags if self.dtype is None else bags.astype(self.dtype)
