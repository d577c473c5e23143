"""A dropless mixture of experts (MoE) for Flax, which sorts tokens by expert and runs grouped GEMMs."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks, sharding
from jbs.base.checks import Shape
from jbs.core.linear import Arrays, LinearMap
from jbs.ops.ragged_dot.api import ragged_dot
from jbs.sparse.targets import as_int32

_LECUN = initializers.lecun_normal()


class MoE(nnx.Module):
    """A dropless mixture of experts, which sums the outputs of each token's `top_k` experts with router weights.

    Expert `e` computes `(silu(x @ gate[e]) * (x @ up[e])) @ down[e]`. The router works in float32.

    Args:
        features: The size of a token.
        hidden_features: The size of an expert's hidden layer.
        num_experts: The number of experts.
        top_k: The number of experts for each token, which are those of highest probability. Ties go to the lower index.
        normalize: Whether a token's weights are scaled to sum to 1. By default they are, unless `top_k` is 1, where
            that would leave the router without a gradient.
        dtype: The dtype of the experts' computation. By default it is promoted from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of float32 products, as in `jnp.matmul`.
        kernel_init: The initialiser for each matrix of each expert, by default LeCun normal.
        router_init: The initialiser for the router's matrix, by default LeCun normal.
        rngs: The random streams. Initialisation uses `params`.
        kernel_metadata: Metadata for the experts' three Params, such as their sharding.

    Attributes:
        router: A Param, `[features, num_experts]`.
        gate: A Param, `[num_experts, features, hidden_features]`.
        up: A Param of the same shape.
        down: A Param, `[num_experts, hidden_features, features]`.

    Example:
        >>> y, balance = jbs.nn.MoE(16, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))(jnp.ones((3, 10, 16)))
        >>> y.shape, balance.shape
        ((3, 10, 16), ())
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        normalize: bool | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        router_init: Initializer = _LECUN,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.features = checks.count("features", features)
        self.hidden_features = checks.count("hidden_features", hidden_features)
        self.num_experts, self.top_k = checks.count("num_experts", num_experts), checks.count("top_k", top_k)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, {num_experts}, got {top_k}")
        self.normalize = top_k > 1 if normalize is None else normalize
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision

        def experts(*shape: int) -> nnx.Param[jax.Array]:
            keys = jax.random.split(rngs.params(), num_experts)
            return nnx.Param(
                jax.vmap(lambda key: kernel_init(key, shape, param_dtype))(keys), **(kernel_metadata or {})
            )

        self.router = nnx.Param(router_init(rngs.params(), (features, num_experts), param_dtype))
        self.gate, self.up = experts(features, hidden_features), experts(features, hidden_features)
        self.down = experts(hidden_features, features)

    def __call__(self, inputs: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """Takes `[..., features]` inputs, and returns outputs of that shape and the load-balancing loss of `route`.

        `mask` is boolean `[...]`, and False marks padding. A padding token is sent to no expert, and its output is 0
        whatever it holds.
        """
        experts, weights, balance = self.route(inputs, mask)
        return self.mix(inputs, experts, weights), balance

    def route(self, inputs: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each token's experts and their float32 weights, both `[..., top_k]`, and the load-balancing loss.

        The loss is the Switch Transformer's. For each expert, multiply its fraction of the assignments by its mean
        router probability. The loss is the sum of those products times `num_experts`, so it is 1 if the load is even.

        A token whose `mask` is False is left out of the loss, and gets the expert -1 with the weight 0.
        """
        x = checks.features("inputs", inputs, self.features).astype(jnp.float32)
        is_real = _real_tokens(mask, x)
        logits = jnp.tensordot(
            jnp.where(is_real, x, 0), self.router[...].astype(jnp.float32), 1, precision=self.precision
        )
        probabilities = jax.nn.softmax(logits)
        experts = sharding.top_k(jax.lax.stop_gradient(logits), self.top_k)
        is_chosen = jax.nn.one_hot(experts, self.num_experts, dtype=jnp.float32)
        weights = (is_chosen * probabilities[..., None, :]).sum(-1)
        weights = weights / weights.sum(-1, keepdims=True) if self.normalize else weights
        tokens, axes = jnp.maximum(is_real.sum(dtype=jnp.float32), 1), range(x.ndim - 1)
        assignments, probability_sums = (
            jnp.where(is_real, each, 0).sum(axes) for each in (is_chosen.sum(-2), probabilities)
        )
        balance = self.num_experts * (assignments / (tokens * self.top_k) * probability_sums).sum() / tokens
        return jnp.where(is_real, experts, -1), jnp.where(is_real, weights, 0), balance

    def mix(self, inputs: ArrayLike, experts: ArrayLike, weights: ArrayLike) -> jax.Array:
        """Runs each token through its `[..., k]` experts, and returns the weighted sum of their outputs.

        An expert index that is out of range, such as -1, adds nothing.
        """
        x = checks.features("inputs", inputs, self.features)
        experts, weights = checks.dense_array("experts", experts, 1), checks.dense_array("weights", weights)
        if not jnp.issubdtype(experts.dtype, jnp.integer):
            raise TypeError(f"experts must hold integers, got {experts.dtype}")
        if experts.shape[:-1] != x.shape[:-1] or experts.shape[-1] == 0 or weights.shape != experts.shape:
            raise ValueError(
                f"experts and weights must both be [..., k] for inputs {x.shape}, "
                f"got {experts.shape} and {weights.shape}"
            )
        x, *matrices = promote_dtype((x, self.gate[...], self.up[...], self.down[...]), dtype=self.dtype)
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            sharding.require(name, matrix, ((), *sharding.spec_of(matrix)[1:]))
        return _run_experts(x, as_int32(experts), weights, matrices, sharding.parts_of(x)[:-1], self.precision)


def _real_tokens(mask: ArrayLike | None, x: jax.Array) -> jax.Array:
    """Returns a boolean `[..., 1]` mask of the `[..., features]` tokens that are not padding."""
    if mask is None:
        return jnp.ones_like(x, bool)[..., :1]
    mask = checks.dense_array("mask", mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"mask must be boolean, with False at padding, got {mask.dtype}; pass mask != 0")
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask must have shape {x.shape[:-1]}, an entry for each token of inputs, got {mask.shape}")
    return mask[..., None]


@sharding.batched(1, 1, 1, sharding.UNBATCHED)
def _run_experts(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    matrices: list[jax.Array],
    shards: Shape,
    precision: PrecisionLike,
) -> jax.Array:
    """Sorts the tokens by expert, runs the experts as grouped GEMMs, and sums each token's weighted outputs.

    `shards` says into how many pieces devices may divide each token axis. Each shard is sorted on its own.
    """
    (gate, up, down), rank = matrices, len(shards)
    sizes = tuple(size // count for size, count in zip(x.shape, shards, strict=False))
    split_shape = tuple(size for pair in zip(shards, sizes, strict=True) for size in pair)

    def split_into_shards(tokens: jax.Array) -> jax.Array:
        tokens = jnp.moveaxis(tokens.reshape(*split_shape, tokens.shape[-1]), range(0, 2 * rank, 2), range(rank))
        return tokens.reshape(*shards, math.prod(sizes), tokens.shape[-1])

    assignments = jax.lax.collapse(
        split_into_shards(jnp.where((experts >= 0) & (experts < len(gate)), experts, len(gate))), -2
    )
    order = sharding.argsort(assignments)
    inverse = sharding.argsort(order)
    counts = jax.nn.one_hot(assignments, len(gate), dtype=jnp.int32).sum(-2)
    product = functools.partial(ragged_dot, group_sizes=counts, precision=precision)
    tokens, order, inverse = sharding.varying_alike(split_into_shards(x), order, inverse)
    rows = _permute_rows(tokens, order, inverse, experts.shape[-1])
    outputs = _permute_rows(product(jax.nn.silu(product(rows, gate)) * product(rows, up), down), inverse, order, 1)
    outputs = jnp.moveaxis(
        outputs.reshape(*shards, *sizes, experts.shape[-1], x.shape[-1]), range(rank), range(0, 2 * rank, 2)
    )
    outputs = outputs.reshape(*experts.shape, x.shape[-1]).astype(jnp.float32)
    return (outputs * weights[..., None].astype(jnp.float32)).sum(-2).astype(x.dtype)


def _permute_rows(rows: jax.Array, order: jax.Array, inverse: jax.Array, copies: int) -> jax.Array:
    """Repeats each row `copies` times, and permutes the result by `order`."""
    return _RowPermutation(copies)((order, inverse), (rows,))[0]


@dataclasses.dataclass(frozen=True)
class _RowPermutation(LinearMap):
    """Its transpose is a gather too. JAX's own would be a scatter-add, whose order of additions is not fixed."""

    copies: int

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        return [jnp.take_along_axis(inputs[0], constants[0][..., None] // self.copies, -2, mode="promise_in_bounds")]

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Arrays:
        (order, inverse), (*shards, assignments, width) = constants, cotangents[0].shape
        rows = _permute_rows(cotangents[0], inverse, order, 1)
        return [rows.reshape(*shards, assignments // self.copies, self.copies, width).sum(-2)]
