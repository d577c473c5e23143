"""The public functions for log-probabilities and entropy, which never materialise the softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks, sharding
from jbs.base.sharding import AxisName
from jbs.core import backends
from jbs.core.operand import Vectors
from jbs.core.operation import apply
from jbs.ops.logits import arguments
from jbs.ops.logits.operations import LogProbs, undo_broadcast
from jbs.ops.logits.vocabulary import Vocabulary
from jbs.sparse.targets import as_int32


def entropy_from_logits(
    logits: ArrayLike, *, temperature: ArrayLike = 1.0, dtype: DTypeLike | None = None, axis_name: AxisName = None
) -> jax.Array:
    """The entropy, in nats, of `softmax(logits / temperature)` along the last axis.

    A logit of -inf is a class of probability zero, and a row that is all -inf has an entropy of 0.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. The arithmetic is in float32.
        temperature: A positive scalar, or an array that broadcasts to `[...]`. It may be traced, and has a gradient.
        dtype: The result's dtype, by default that of `logits`. Use float32 if the result feeds a loss.
        axis_name: Inside `jax.shard_map`, the mesh axis along which each device holds a run of the vocabulary. The
            other arguments must be the same on all those devices, and so is the result.

    Returns:
        The entropy of each row, with shape `[...]`.

    Example:
        >>> print(jbs.entropy_from_logits(jnp.array([[0, 0, -jnp.inf], [5, -jnp.inf, -jnp.inf]])).round(3))
        [0.693 0.   ]
    """
    logits, temperature, dtype, vocabulary = _checked(logits, temperature, dtype, axis_name)
    return _run(LogProbs(backends.choice(), True, vocabulary), dtype, logits, temperature, None)[1]


def selective_log_softmax(
    logits: ArrayLike,
    index: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Computes `log_softmax(logits / temperature)` along the last axis, but only for the classes in `index`.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. The arithmetic is in float32.
        index: Integer class indices, `[...]` or `[..., K]`. A negative index, such as -100, gives 0, and an index of
            `V` or more gives NaN. Neither kind contributes to the gradient.
        temperature: A positive scalar, or an array that broadcasts to `[...]`. It may be traced, and has a gradient.
        dtype: The result's dtype, by default that of `logits`. Use float32 if the result feeds a loss.
        axis_name: Inside `jax.shard_map`, the mesh axis along which each device holds a run of the vocabulary. The
            other arguments must be the same on all those devices, and so is the result.

    Returns:
        The log-probabilities, shaped like `index`.

    Example:
        >>> print(jbs.selective_log_softmax(jnp.zeros((2, 4)), jnp.array([3, -100])).round(3))
        [-1.386  0.   ]
    """
    logits, temperature, dtype, vocabulary = _checked(logits, temperature, dtype, axis_name)
    index = _checked_index(index, logits, vocabulary)
    return _run(LogProbs(backends.choice(), False, vocabulary), dtype, logits, temperature, index)[0]


def log_probs_and_entropy(
    logits: ArrayLike,
    index: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the results of both `selective_log_softmax` and `entropy_from_logits`.

    It reads the logits only once, and its backward pass writes a single gradient for both results. The arguments are
    those of `selective_log_softmax`.

    Example:
        >>> log_prob, entropy = jbs.log_probs_and_entropy(jnp.log(jnp.array([1.0, 3.0])), 1)
        >>> print(f"{log_prob:.4f} {entropy:.4f}")
        -0.2877 0.5623
    """
    logits, temperature, dtype, vocabulary = _checked(logits, temperature, dtype, axis_name)
    index = _checked_index(index, logits, vocabulary)
    return _run(LogProbs(backends.choice(), True, vocabulary), dtype, logits, temperature, index)


def _checked(logits: Any, temperature: Any, dtype: Any, axis_name: Any) -> tuple[jax.Array, Any, np.dtype, Vocabulary]:
    logits = checks.dense_array("logits", logits, min_ndim=1)
    checks.floating("logits", logits.dtype)
    vocabulary = Vocabulary.of(axis_name)
    checks.count("the size of the vocabulary, logits.shape[-1],", vocabulary.size(logits.shape[-1]))
    dtype = logits.dtype if dtype is None else checks.as_dtype("dtype", dtype)
    checks.floating("dtype", dtype)
    return logits, arguments.temperature(temperature, "logits", logits.shape), dtype, vocabulary


def _checked_index(index: Any, logits: jax.Array, vocabulary: Vocabulary) -> jax.Array:
    index = arguments.classes("index", index, vocabulary.size(logits.shape[-1]))
    rows = logits.shape[:-1]
    pairs = zip(rows, index.shape, strict=False)
    if index.ndim - len(rows) not in (0, 1) or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"index must have shape {rows}, or that and one more axis, for logits {logits.shape}, got {index.shape}"
        )
    return index


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    operation: "LogProbs", dtype: np.dtype, logits: jax.Array, temperature: jax.Array, index: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    temperature = arguments.usable(temperature, logits.ndim)
    rows, vocabulary = logits.shape[:-1], operation.vocabulary.size(logits.shape[-1])
    shape = () if index is None else jnp.broadcast_shapes(rows, index.shape[: len(rows)]) + index.shape[len(rows) :]
    # With no indices, pass one ignored index, because XLA crashes on an empty residual that leaves a `shard_map`.
    if index is None or index.size == 0:
        classes = jnp.full((1,) * logits.ndim, vocabulary, jnp.int32)
    else:
        classes = as_int32(index)
        classes = jnp.where((classes >= 0) & (classes < vocabulary), classes, vocabulary)
        classes = classes[..., None] if index.ndim < logits.ndim else classes
    logits = sharding.varying_along(operation.vocabulary.axes, logits)
    log_probs, entropy, *_ = apply(operation, Vectors(logits), Vectors(temperature), Vectors(classes))
    if index is None or index.size == 0:
        log_probs, entropy = jnp.zeros(shape), operation.vocabulary.sum(entropy)
    else:
        log_probs = jnp.where(as_int32(index) < vocabulary, log_probs.reshape(shape), jnp.nan)
        log_probs, entropy = operation.vocabulary.sum((log_probs, entropy))
    return log_probs.astype(dtype), undo_broadcast(entropy, rows)[..., 0].astype(dtype)
