"""A dropless mixture of experts (MoE) for Flax: a router, and the parameters for `jbs.moe`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.lax import PrecisionLike
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks, sharding
from jbs.base.sharding import AxisName
from jbs.ops.common.einsum import einsum_float32
from jbs.ops.moe.api import default_activation, moe
from jbs.ops.moe.top_k import take_chosen, top_k
from jbs.sparse.targets import as_int32

_LECUN = initializers.lecun_normal()


class BalancingBias(nnx.Variable[jax.Array]):
    """The variable that `MoE.rebalance` updates. It is not a Param, so an optimiser leaves it alone."""


class MoE(nnx.Module):
    """A dropless mixture of experts, which sums the outputs of each token's `top_k` experts with router weights.

    Expert `e` computes `activation(x @ gate[e], x @ up[e]) @ down[e]`. The router's scores are float32.

    Args:
        features: The size of a token.
        hidden_features: The size of an expert's hidden layer.
        num_experts: The number of experts.
        top_k: The number of experts for each token, which are those of highest score. Ties go to the lower index.
        normalize: Whether a token's weights are scaled to sum to 1. By default they are, unless `top_k` is 1, where
            that would leave the router without a gradient.
        activation: As in `jbs.moe`, by default `silu(g) * u`.
        gated: Whether the experts have a `gate`. If not, `activation` takes one argument.
        use_bias: Whether each of the experts' matrices has a bias.
        use_router_bias: Whether the router's logits have a bias.
        scoring: What turns the router's logits into scores: "softmax" or "sigmoid".
        use_balancing_bias: Whether a bias is added to the scores for choosing the experts, but not for weighting them.
            `rebalance` updates it.
        num_groups: The number of equal groups of consecutive experts, for `top_groups`.
        top_groups: If given, a token's experts come from only so many groups: those whose two best scores have the
            greatest sum.
        routed_scale: A factor for the weights, after any normalisation.
        shared_features: If not 0, the hidden size of one more expert, which every token uses with the weight 1.
        dtype: The dtype of the experts' computation. By default it is promoted from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of float32 products, as in `jnp.matmul`.
        kernel_init: The initialiser for each matrix of each expert, by default LeCun normal.
        router_init: The initialiser for the router's matrix, by default LeCun normal.
        rngs: The random streams. Initialisation uses `params`.
        kernel_metadata: Metadata for the Params `gate`, `up` and `down`, such as their sharding.
        axis_name: For a layer that is called inside `jax.shard_map`, the mesh axis that divides the experts, as in
            `jbs.moe`. Of a Param that a device holds whole, it uses its own experts' part.
        load_axis_name: The axes of that `shard_map` over which the load-balancing loss and `rebalance` count the
            tokens, by default `axis_name`. Name all that divide the tokens to get one device's results.

    Attributes:
        router: A Param, `[features, num_experts]`.
        gate: A Param, `[num_experts, features, hidden_features]`.
        up: A Param of the same shape.
        down: A Param, `[num_experts, hidden_features, features]`.
        gate_bias, up_bias, down_bias: Params with a row for each expert, or None.
        router_bias: A `[num_experts]` Param, or None.
        balancing_bias: A float32 `[num_experts]` variable, or None.
        shared_gate, shared_up, shared_down: The shared expert's matrices as Params, or None. It has no biases.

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
        activation: Callable[..., jax.Array] | None = None,
        gated: bool = True,
        use_bias: bool = False,
        use_router_bias: bool = False,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        use_balancing_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        routed_scale: float = 1.0,
        shared_features: int = 0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        router_init: Initializer = _LECUN,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        axis_name: AxisName = None,
        load_axis_name: AxisName = None,
    ) -> None:
        self.features = checks.count("features", features)
        self.hidden_features = checks.count("hidden_features", hidden_features)
        self.num_experts, self.top_k = checks.count("num_experts", num_experts), checks.count("top_k", top_k)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, {num_experts}, got {top_k}")
        if scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
        self.num_groups = checks.count("num_groups", num_groups)
        if num_groups == 0 or num_experts % num_groups:
            raise ValueError(f"num_groups must divide num_experts, {num_experts}, got {num_groups}")
        self.top_groups = num_groups if top_groups is None else checks.count("top_groups", top_groups, num_groups)
        if (reach := self.top_groups * (num_experts // num_groups)) < top_k:
            raise ValueError(f"top_groups must cover top_k, {top_k} experts, but {top_groups} groups have {reach}")
        self.shared_features = checks.count("shared_features", shared_features)
        self.activation, self.scoring, self.routed_scale = activation, scoring, float(routed_scale)
        self.normalize = top_k > 1 if normalize is None else normalize
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        self.axis_name, self.load_axis_name = axis_name, axis_name if load_axis_name is None else load_axis_name

        def experts(*shape: int) -> nnx.Param[jax.Array]:
            keys = jax.random.split(rngs.params(), num_experts)
            return nnx.Param(
                jax.vmap(lambda key: kernel_init(key, shape, param_dtype))(keys), **(kernel_metadata or {})
            )

        def zeros(is_used: bool, *shape: int) -> Any:
            return nnx.Param(jnp.zeros(shape, param_dtype)) if is_used else None

        def shared(is_used: bool, *shape: int) -> Any:
            return nnx.Param(kernel_init(rngs.params(), shape, param_dtype)) if is_used and shared_features else None

        self.router = nnx.Param(router_init(rngs.params(), (features, num_experts), param_dtype))
        self.gate = experts(features, hidden_features) if gated else None
        self.up, self.down = experts(features, hidden_features), experts(hidden_features, features)
        self.gate_bias = zeros(use_bias and gated, num_experts, hidden_features)
        self.up_bias = zeros(use_bias, num_experts, hidden_features)
        self.down_bias = zeros(use_bias, num_experts, features)
        self.router_bias = zeros(use_router_bias, num_experts)
        self.balancing_bias = BalancingBias(jnp.zeros(num_experts, jnp.float32)) if use_balancing_bias else None
        self.shared_gate = shared(gated, features, shared_features)
        self.shared_up = shared(True, features, shared_features)
        self.shared_down = shared(True, shared_features, features)

    def __call__(self, inputs: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """Takes `[..., features]` inputs, and returns outputs of that shape and the load-balancing loss of `route`.

        `mask` is boolean `[...]`, and False marks padding. A padding token is sent to no expert, and its output is 0
        whatever it holds.
        """
        # A subclass that is never given a mask may have a `route` that takes none.
        experts, weights, balance = self.route(inputs) if mask is None else self.route(inputs, mask)
        outputs = self.mix(inputs, experts, weights)
        return outputs + self.shared(inputs, mask) if self.shared_features else outputs, balance

    def route(self, inputs: ArrayLike, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each token's experts and their float32 weights, both `[..., top_k]`, and the load-balancing loss.

        The loss is the Switch Transformer's. For each expert, multiply its fraction of the assignments by its mean
        router probability. The loss is the sum of those products times `num_experts`, so it is 1 if the load is even.
        Sigmoid scores are scaled to sum to 1 for this.

        A token whose `mask` is False is left out of the loss, and gets the expert -1 with the weight 0.
        """
        x, router = checks.features("inputs", inputs, self.features), self.router[...]
        is_real = _real_tokens(mask, x)
        logits = _plus(_router_logits(jnp.where(is_real, x, 0), router, self.precision), self.router_bias)
        log_scores = logits if self.scoring == "softmax" else jax.nn.log_sigmoid(logits)
        probabilities = jax.nn.softmax(log_scores)
        scores = probabilities if self.scoring == "softmax" else jax.nn.sigmoid(logits)
        experts = self._choose(logits, scores)
        is_chosen = jax.nn.one_hot(experts, self.num_experts, dtype=jnp.float32)
        chosen = take_chosen(log_scores if self.normalize else scores, experts)
        weights = self.routed_scale * (jax.nn.softmax(chosen) if self.normalize else chosen)
        sums = [jnp.where(is_real, each, 0).sum(range(x.ndim - 1)) for each in (is_chosen.sum(-2), probabilities)]
        tokens, assignments, probability_sums = self._of_all_devices(is_real.sum(dtype=jnp.float32), *sums)
        tokens = jnp.maximum(tokens, 1)
        balance = self.num_experts * (assignments / (tokens * self.top_k) * probability_sums).sum() / tokens
        return jnp.where(is_real, experts, -1), jnp.where(is_real, weights, 0), balance

    def _of_all_devices(self, *sums: jax.Array) -> tuple[jax.Array, ...]:
        axes = sharding.named_axes(self.load_axis_name, "load_axis_name")
        return jax.lax.psum(sharding.varying_along(axes, sums), axes) if axes else sums

    def _choose(self, logits: jax.Array, scores: jax.Array) -> jax.Array:
        if self.balancing_bias is None and self.top_groups == self.num_groups:
            return top_k(logits, self.top_k)  # Different logits can round to one score.
        scores = _plus(jax.lax.stop_gradient(scores), self.balancing_bias)
        if self.top_groups < self.num_groups:
            size = self.num_experts // self.num_groups
            groups = scores.reshape(*scores.shape[:-1], self.num_groups, size)
            kept = top_k(take_chosen(groups, top_k(groups, min(size, 2))).sum(-1), self.top_groups)
            is_kept = jax.nn.one_hot(kept, self.num_groups, dtype=bool).any(-2)
            scores = jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(scores.shape)
        return top_k(scores, self.top_k)

    def rebalance(self, experts: ArrayLike, rate: ArrayLike = 1e-3) -> None:
        """Raises `balancing_bias` by `rate` for each expert with less than the mean load, and lowers it for more.

        `experts` holds a training step's choices, as `route` gave them. Those out of range, such as -1, do not count.
        """
        if self.balancing_bias is None:
            raise ValueError("rebalance needs a layer that was made with use_balancing_bias=True")
        experts = checks.dense_array("experts", experts)
        if not jnp.issubdtype(experts.dtype, jnp.integer):
            raise TypeError(f"experts must hold integers, got {experts.dtype}")
        is_chosen = jax.nn.one_hot(as_int32(experts), self.num_experts, dtype=bool)
        (loads,) = self._of_all_devices(is_chosen.sum(range(experts.ndim), dtype=jnp.int32))
        mean, remainder = jnp.divmod(loads.sum(dtype=jnp.int32), self.num_experts)
        signs = jnp.where(loads == mean, jnp.sign(remainder), jnp.sign(mean - loads))
        self.balancing_bias[...] += jnp.asarray(rate, jnp.float32) * signs.astype(jnp.float32)

    def mix(self, inputs: ArrayLike, experts: ArrayLike, weights: ArrayLike) -> jax.Array:
        """Runs each token through its `[..., k]` experts, and returns the weighted sum of their outputs.

        An expert index that is out of range, such as -1, adds nothing.
        """
        x = checks.features("inputs", inputs, self.features)
        x, *matrices = promote_dtype((x, *self._own(self.gate, self.up, self.down)), dtype=self.dtype)
        return moe(
            x,
            experts,
            weights,
            *matrices,
            activation=self.activation,
            biases=self._own(self.gate_bias, self.up_bias, self.down_bias),
            precision=self.precision,
            axis_name=self.axis_name,
        )

    def _own(self, *variables: nnx.Variable[jax.Array] | None) -> list[Any]:
        """The values of Params that have a row for each expert, for this device's experts."""
        if not (axes := sharding.named_axes(self.axis_name)):
            return _values(*variables)
        size, rest = divmod(self.num_experts, devices := jax.lax.axis_size(axes))
        if rest:
            raise ValueError(f"the {devices} devices along axis_name must divide num_experts, {self.num_experts}")

        def own(x: jax.Array) -> jax.Array:
            if len(x) not in (size, self.num_experts):
                raise ValueError(f"the experts must be sharded along axis_name alone, but a device has {len(x)}")
            return x if len(x) == size else jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * size, size)

        return jax.tree.map(own, _values(*variables))

    def shared(self, inputs: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """The output of the shared expert, which calling the layer adds to that of `mix`."""
        if not self.shared_features:
            raise ValueError("shared needs a layer that was made with shared_features")
        x = checks.features("inputs", inputs, self.features)
        is_real, matrices = _real_tokens(mask, x), _values(self.shared_gate, self.shared_up, self.shared_down)
        x, *first, down = promote_dtype((jnp.where(is_real, x, 0), *matrices), dtype=self.dtype)
        products = [
            jnp.tensordot(x, w, 1, precision=self.precision).astype(jnp.float32) for w in first if w is not None
        ]
        hidden = (self.activation or default_activation)(*products).astype(x.dtype)
        return jnp.where(is_real, jnp.tensordot(hidden, down, 1, precision=self.precision), 0)


def _router_logits(x: jax.Array, router: jax.Array, precision: PrecisionLike) -> jax.Array:
    if x.dtype == router.dtype == jnp.bfloat16:
        return _bfloat16_logits(x, router)
    return jnp.tensordot(x.astype(jnp.float32), router.astype(jnp.float32), 1, precision=precision)


@jax.custom_jvp
def _bfloat16_logits(x: jax.Array, router: jax.Array) -> jax.Array:
    """The same float32 logits, with no float32 copy of `x` or of its gradient."""
    return einsum_float32("...d,de->...e", x, router, jax.lax.Precision.DEFAULT)


_bfloat16_logits.defjvps(
    lambda dx, _, x, router: jnp.tensordot(dx, router, 1).astype(jnp.float32),
    lambda d_router, _, x, router: jnp.tensordot(x, d_router, 1).astype(jnp.float32),
)


def _values(*variables: nnx.Variable[jax.Array] | None) -> list[Any]:
    return [None if x is None else x[...] for x in variables]


def _plus(scores: jax.Array, bias: nnx.Variable[jax.Array] | None) -> jax.Array:
    return scores if bias is None else scores + jnp.expand_dims(bias[...].astype(jnp.float32), range(scores.ndim - 1))


def _real_tokens(mask: ArrayLike | None, x: jax.Array) -> jax.Array:
    """Returns a boolean `[..., 1]` mask of the `[..., features]` tokens that are not padding."""
    if mask is None:
        return jnp.ones_like(x.sum(-1, keepdims=True), bool)
    mask = checks.dense_array("mask", mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"mask must be boolean, with False at padding, got {mask.dtype}; pass mask != 0")
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask must have shape {x.shape[:-1]}, an entry for each token of inputs, got {mask.shape}")
    return mask[..., None]
