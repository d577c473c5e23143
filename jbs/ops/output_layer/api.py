"""The public `linear_log_probs` and `linear_cross_entropy`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jbs.base import checks, sharding
from jbs.base.sharding import AxisName
from jbs.core import backends
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.ops.logits import arguments
from jbs.ops.logits.vocabulary import Vocabulary
from jbs.ops.output_layer.cross_entropy import LinearCrossEntropy
from jbs.ops.output_layer.layer import Options
from jbs.ops.output_layer.log_probs import LinearLogProbs
from jbs.sparse import padding
from jbs.sparse.targets import as_int32

type _Layer = tuple[Operand, Operand, Operand]  # hidden, weight and bias


def linear_log_probs(
    hidden: ArrayLike,
    weight: ArrayLike,
    index: ArrayLike,
    *,
    transpose_weight: bool = False,
    bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    precision: PrecisionLike = None,
    axis_name: AxisName = None,
) -> Any:
    """Each token's log-probability of one class, straight from the hidden states. The logits are made in chunks.

    The logits are `hidden @ weight + bias`, then capped, then divided by the temperature. They stay in float32.

    Args:
        hidden: `[..., D]`, in float32, bfloat16 or float16.
        weight: `[D, V]`, in the same dtype.
        index: `[...]` integer classes. A row with a negative index, such as -100, is skipped: it takes no work, gives
            0 and has no gradient, whatever it holds. An index of `V` or more gives NaN, and no gradient.
        transpose_weight: Whether `weight` is `[V, D]`, as a tied embedding is.
        bias: `[V]`. A bias of -inf gives its class a probability of zero, unless there is a cap.
        temperature: A positive scalar, or an array that broadcasts to `[...]`. It may be traced, and has a gradient.
        softcap: A positive Python number. A logit `x` becomes `softcap * tanh(x / softcap)`.
        return_entropy: Whether to return each row's entropy too, in nats. It is 0 for a skipped row.
        precision: For float32, as in `jnp.matmul`.
        axis_name: Inside `jax.shard_map`, the mesh axis along which each device holds a run of the vocabulary, in
            `weight` and `bias`. The other arguments must be the same on all those devices, and so is the result.

    Returns:
        The float32 `[...]` log-probabilities, or a pair of them and the entropies.

    Example:
        >>> weight = jnp.log(jnp.array([[1.0, 3.0]]))
        >>> print(jnp.exp(jbs.linear_log_probs(jnp.ones((2, 1)), weight, jnp.array([1, 0]))).round(2))
        [0.75 0.25]
    """
    layer, options = _checked(hidden, weight, bias, transpose_weight, softcap, precision, axis_name)
    rows, classes = layer[0].data_batch, options.classes(layer[1].data)
    temperature = arguments.temperature(temperature, "hidden", layer[0].data.shape)
    operation = LinearLogProbs(backends.choice(), options, bool(return_entropy), has_mean=False)
    log_probs, entropy = _log_probs(operation, layer, temperature, _checked_index("index", index, rows, classes))
    return (log_probs, entropy) if return_entropy else log_probs


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    transpose_weight: bool = False,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    precision: PrecisionLike = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """The mean cross-entropy of an output layer, straight from the hidden states. The logits are made in chunks.

    With gradients it is faster than a mean of `linear_log_probs`, because it need not compute the logits twice. It
    computes its gradients in the forward pass instead. Each step of a differentiated `scan` would keep its own, so take
    the gradient inside the `scan`, or wrap the step in `jax.checkpoint`.

    Args:
        hidden: `[..., D]`, in float32, bfloat16 or float16.
        weight: `[D, V]`, in the same dtype.
        labels: `[...]` integer classes. A row with a negative label, such as -100, is skipped: it takes no work and
            has no gradient, whatever it holds. A label of `V` or more makes the loss NaN, and its row has no gradient.
        transpose_weight: Whether `weight` is `[V, D]`, as a tied embedding is.
        bias: `[V]`, which is added to the logits.
        softcap: A positive Python number. A logit `x`, with its bias, becomes `softcap * tanh(x / softcap)`.
        weights: The rows' weights in the mean, which broadcast to `[...]`. A row of weight 0 is skipped too.
        label_smoothing: From 0 to 1: the share of the target that is spread evenly over all the classes.
        z_loss: Adds this times the square of the logits' log-sum-exp to each row's loss.
        precision: For float32, as in `jnp.matmul`.
        axis_name: Inside `jax.shard_map`, the mesh axis along which each device holds a run of the vocabulary, in
            `weight` and `bias`. The other arguments must be the same on all those devices, and so is the result.

    Returns:
        A float32 scalar: the weighted mean over the rows that are not skipped, or 0 if there are none.

    Example:
        >>> loss = jbs.linear_cross_entropy(jnp.ones((3, 8)), jnp.zeros((8, 4)), jnp.array([2, -100, 0]))
        >>> print(f"{loss:.3f}")
        1.386
    """
    layer, options = _checked(hidden, weight, bias, transpose_weight, softcap, precision, axis_name)
    rows, classes = layer[0].data_batch, options.classes(layer[1].data)
    labels = _checked_index("labels", labels, rows, classes)
    weights = checks.dense_array("weights", np.float32(1) if weights is None else weights)
    checks.real("weights", weights.dtype, or_bool=True)
    if not checks.broadcasts_to(weights.shape, rows):
        raise ValueError(f"weights must broadcast to {rows}, the rows of hidden, got shape {weights.shape}")
    smoothing, z_loss = _number("label_smoothing", label_smoothing, 1), _number("z_loss", z_loss, math.inf)
    smoothing = smoothing if checks.is_traced(smoothing) or smoothing else None
    operation = LinearCrossEntropy(backends.choice(), options, len(rows))
    return _cross_entropy(operation, layer, weights, labels, smoothing, z_loss)


def _checked(
    hidden: Any, weight: Any, bias: Any, transposed: Any, softcap: Any, precision: Any, axis_name: Any
) -> tuple[_Layer, Options]:
    hidden, weight = checks.dense_array("hidden", hidden, min_ndim=1), checks.dense_array("weight", weight)
    hidden, weight = checks.floats_of_one_dtype(hidden=hidden, weight=weight)
    features, transposed = hidden.shape[-1], bool(transposed)
    if weight.ndim != 2 or weight.shape[transposed] != features:
        fits_the_other_way = weight.ndim == 2 and weight.shape[not transposed] == features
        raise ValueError(
            f"weight must be {f'[V, {features}]' if transposed else f'[{features}, V]'} for hidden {hidden.shape}, "
            f"got shape {weight.shape}" + (f"; pass transpose_weight={not transposed}" if fits_the_other_way else "")
        )
    classes, vocabulary = weight.shape[not transposed], Vocabulary.of(axis_name)
    checks.count("the size of weight's vocabulary", vocabulary.size(classes), checks.MAX_EXTENT - 512)
    checks.count("the number of rows in hidden", math.prod(hidden.shape[:-1]))
    if bias is not None:
        bias = checks.dense_array("bias", bias)
        checks.floating("bias", bias.dtype)
        if bias.shape != (classes,):
            raise ValueError(f"bias must have shape ({classes},), an entry for each class, got {bias.shape}")
    if checks.is_traced(softcap := checks.softcap(softcap)):
        raise TypeError("softcap is compiled into the kernels, so it must be a Python number, not a traced value")
    weight = sharding.varying_along(vocabulary.axes, weight)
    layer = Vectors(hidden), Operand(weight), Operand(None) if bias is None else Vectors(bias)
    return layer, Options(transposed, softcap, resolve_precision(precision), vocabulary)


def _number(name: str, value: Any, most: float) -> Any:
    """A Python float from 0 to `most`, or a traced float32 scalar that is NaN outside that range."""
    number = checks.scalar(name, value)
    if checks.is_traced(number):
        return jnp.where((number >= 0) & (number <= most), number, jnp.nan)
    if not 0 <= number <= most:
        raise ValueError(f"{name} must be {'from 0 to 1' if most == 1 else 'at least 0'}, got {value}")
    return number


def _checked_index(name: str, index: Any, rows: checks.Shape, classes: int) -> jax.Array:
    index = arguments.classes(name, index, classes)
    if index.ndim != len(rows) or not checks.broadcasts_to(index.shape, rows):
        raise ValueError(f"{name} must have shape {rows}, an entry for each row of hidden, got {index.shape}")
    return index


def _nonempty(layer: _Layer) -> _Layer:
    """Gives a layer with no features, or with no classes, one of zeros."""

    def padded(x: jax.Array, axes: int) -> jax.Array:
        return jnp.pad(x, [(0, int(size == 0 and axis >= x.ndim - axes)) for axis, size in enumerate(x.shape)])

    if layer[1].data.size:
        return layer
    hidden, weight, bias = layer
    return Vectors(padded(hidden.data, 1)), Operand(padded(weight.data, 2)), jax.tree.map(lambda x: padded(x, 1), bias)


@functools.partial(jax.jit, static_argnums=0)
def _log_probs(operation: LinearLogProbs, layer: _Layer, temperature: jax.Array, index: jax.Array) -> Any:
    classes = operation.options.classes(layer[1].data)
    index, temperature = jnp.clip(as_int32(index), -1, classes), arguments.usable(temperature, index.ndim + 1)
    rows, _ = apply(operation, *_nonempty(layer), Vectors(temperature), Vectors(index[..., None]))
    log_probs = jnp.where(index < classes, rows.log_prob[..., 0], jnp.nan)
    return operation.options.vocabulary.sum((log_probs, rows.entropy[..., 0]))


@functools.partial(jax.jit, static_argnums=0)
def _cross_entropy(
    operation: LinearCrossEntropy, layer: _Layer, weights: jax.Array, labels: jax.Array, *options: jax.Array | None
) -> jax.Array:
    classes, labels = operation.options.classes(layer[1].data), as_int32(labels)
    weights = padding.with_rank(weights.astype(jnp.float32), labels.ndim)
    zeros = jnp.zeros_like(layer[0].data.sum(-1), jnp.float32)  # one for each row, and sharded as the rows are
    weights = jnp.where(labels >= 0, weights, zeros)
    total, is_wrong = weights.sum(), ((labels >= classes) & (weights != 0)).any()
    shares = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    labels = jnp.where(labels < classes, labels, -1)
    options = jax.tree.map(lambda x: x.astype(jnp.float32), options)
    per_row = [Operand(None) if x is None else Vectors(x[..., None]) for x in (shares, labels, *options)]
    losses, _ = apply(operation, *_nonempty(layer), *per_row)
    return operation.options.vocabulary.sum(losses.sum() + jnp.where(is_wrong, jnp.nan, 0))
