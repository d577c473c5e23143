"""A Flax layer for pooled lookups in one embedding table."""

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

_DEFAULT_INIT = initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)  # the same as `nnx.Embed`'s


class EmbeddingBag(nnx.Module):
    """A layer that owns an embedding table and applies `jbs.embedding_bag` to it.

    The table's gradient is dense, as Optax expects.

    Args:
        num_embeddings: The number of rows in the table.
        features: The width of a row.
        mode: "sum" or "mean".
        dtype: The result's dtype, by default `param_dtype`. The table itself is never converted.
        param_dtype: The table's dtype.
        embedding_init: The table's initialiser. The default is normal, with a variance of `1 / features`.
        rngs: The random streams. Initialisation uses `params`.
        embedding_metadata: Metadata for the table's Param, such as its sharding.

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
        embedding_init: Initializer = _DEFAULT_INIT,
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
        """Pools `[..., N]` indices and weights, with `[..., bags + 1]` offsets, into `[..., bags, features]`."""
        bags = embedding_bag(self.embedding[...], indices, offsets, weights=weights, mode=self.mode)
        return bags if self.dtype is None else bags.astype(self.dtype)
