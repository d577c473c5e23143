"""Log-probabilities and entropy from logits, without a softmax in memory."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jbs import backends, checks, padding
from jbs.backends.distribution import picked
from jbs.backends.operand import Operand, Vectors, joint_batch
from jbs.ops.logits_gradient import LogitsGradient, Summary
from jbs.ops.operation import Operation, Wanted, apply, summed_axes
from jbs.targets import as_int32

# Within these, float32 holds 1 / temperature with room to spare.
_COLDEST, _HOTTEST = 1e-30, 1e30


def entropy_from_logits(
    logits: ArrayLike, *, temperature: ArrayLike = 1.0, dtype: DTypeLike | None = None
) -> jax.Array:
    """The entropy, in nats, of `softmax(logits / temperature)` along the last axis.

    A logit of -inf is a class of probability zero, and a row of nothing else gives 0.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. The arithmetic is in float32.
        temperature: Positive: a scalar, or an array that broadcasts to `[...]`. It may be traced, and has a gradient.
        dtype: Of the result, by default that of `logits`. Ask for float32 in a loss.

    Returns:
        `[...]`.

    Example:
        >>> print(jbs.entropy_from_logits(jnp.array([[0, 0, -jnp.inf], [5, -jnp.inf, -jnp.inf]])).round(3))
        [0.693 0.   ]
    """
    logits, temperature, dtype = _checked(logits, temperature, dtype)
    return _run(LogProbs(backends.choice(), True), dtype, logits, temperature, None)[1]


def selective_log_softmax(
    logits: ArrayLike, index: ArrayLike, *, temperature: ArrayLike = 1.0, dtype: DTypeLike | None = None
) -> jax.Array:
    """`log_softmax(logits / temperature)` along the last axis, at `index` alone.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. The arithmetic is in float32.
        index: Integers, `[...]` or `[..., K]`. A negative one, such as -100, gives 0, and one of `V` or more gives NaN.
            Neither has a gradient.
        temperature: Positive: a scalar, or an array that broadcasts to `[...]`. It may be traced, and has a gradient.
        dtype: Of the result, by default that of `logits`. Ask for float32 in a loss.

    Returns:
        The log-probabilities, shaped like `index`.

    Example:
        >>> print(jbs.selective_log_softmax(jnp.zeros((2, 4)), jnp.array([3, -100])).round(3))
        [-1.386  0.   ]
    """
    logits, temperature, dtype = _checked(logits, temperature, dtype)
    return _run(LogProbs(backends.choice(), False), dtype, logits, temperature, _checked_index(index, logits))[0]


def log_probs_and_entropy(
    logits: ArrayLike, index: ArrayLike, *, temperature: ArrayLike = 1.0, dtype: DTypeLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """`selective_log_softmax` and `entropy_from_logits`, from one read of the logits and with one gradient.

    Example:
        >>> log_prob, entropy = jbs.log_probs_and_entropy(jnp.log(jnp.array([1.0, 3.0])), 1)
        >>> print(f"{log_prob:.4f} {entropy:.4f}")
        -0.2877 0.5623
    """
    logits, temperature, dtype = _checked(logits, temperature, dtype)
    return _run(LogProbs(backends.choice(), True), dtype, logits, temperature, _checked_index(index, logits))


def _checked(logits: Any, temperature: Any, dtype: Any) -> tuple[jax.Array, Any, np.dtype]:
    logits = checks.dense_array("logits", logits, min_ndim=1)
    checks.floating("logits", logits.dtype)
    checks.count("the size of the vocabulary, logits.shape[-1],", logits.shape[-1])
    dtype = logits.dtype if dtype is None else jnp.dtype(dtype)
    checks.floating("dtype", dtype)

    # The values of a JAX array are not read: that would wait for the device.
    is_on_host = isinstance(temperature, np.ndarray | np.generic | float | int)
    temperature = np.asarray(temperature) if is_on_host else checks.dense_array("temperature", temperature)
    if not jnp.isdtype(temperature.dtype, ("real floating", "integral")):
        raise TypeError(f"temperature must be a real number, got {temperature.dtype}")
    if not checks.broadcasts_to(temperature.shape, logits.shape[:-1]):
        raise ValueError(
            f"temperature must be a scalar or broadcast to {logits.shape[:-1]}, the rows of logits {logits.shape}, "
            f"got shape {temperature.shape}"
        )
    if is_on_host:
        with np.errstate(over="ignore"):
            given, temperature = temperature, temperature.astype(np.float32)
        wrong = given[~_is_usable(temperature)]
        if wrong.size:
            raise ValueError(f"temperature must be positive, from {_COLDEST} to {_HOTTEST}, got {wrong[0]}")
    return logits, temperature, dtype


def _is_usable(temperature: Any) -> Any:
    return (temperature >= _COLDEST) & (temperature <= _HOTTEST)


def _checked_index(index: Any, logits: jax.Array) -> jax.Array:
    if isinstance(index, np.ndarray | np.integer | int) and np.asarray(index).dtype in (np.int64, np.uint64):
        index = np.clip(index, -1, logits.shape[-1]).astype(np.int32)  # JAX would wrap it around, into range.
    index = checks.dense_array("index", index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"index must hold integers, got {index.dtype}")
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
    temperature = padding.with_rank(temperature.astype(jnp.float32)[..., None], logits.ndim)
    temperature = jnp.where(_is_usable(temperature), temperature, jnp.nan)
    rows, vocabulary = logits.shape[:-1], logits.shape[-1]
    shape = () if index is None else jnp.broadcast_shapes(rows, index.shape[: len(rows)]) + index.shape[len(rows) :]
    # An ignored index stands in for none: XLA crashes on an empty residual that leaves a `shard_map`.
    if index is None or index.size == 0:
        classes = jnp.full((1,) * logits.ndim, vocabulary, jnp.int32)
    else:
        classes = as_int32(index)
        classes = jnp.where((classes >= 0) & (classes < vocabulary), classes, vocabulary)
        classes = classes[..., None] if index.ndim < logits.ndim else classes
    log_probs, entropy, _ = apply(operation, Vectors(logits), Vectors(temperature), Vectors(classes))
    if index is None or index.size == 0:
        log_probs = jnp.zeros(shape)
    else:
        log_probs = jnp.where(as_int32(index) < vocabulary, log_probs.reshape(shape), jnp.nan)
    return log_probs.astype(dtype), _undo_broadcast(entropy, rows)[..., 0].astype(dtype)


def _undo_broadcast(x: jax.Array, batch: checks.Shape) -> jax.Array:
    """Keeps one of the equal rows along each axis where `batch` has size 1."""
    return x[tuple(map(slice, batch))]


@dataclasses.dataclass(frozen=True)
class LogProbs(Operation):
    """From logits, temperatures and `[..., K]` indices: the log-probabilities, the entropy, and a `Summary`.

    An index equal to the size of the vocabulary is ignored.
    """

    has_entropy: bool  # if not, that result means nothing
    serves_temperature: bool = False  # whether the summary has what the temperature's gradient needs

    def result(self, *operands: Operand) -> Any:
        batch = joint_batch(*operands)
        per_row = jax.ShapeDtypeStruct((*batch, 1), jnp.float32)
        return jax.ShapeDtypeStruct((*batch, operands[2].data.shape[-1]), jnp.float32), per_row, Summary(*[per_row] * 4)

    def forward(self, routines: ModuleType, *operands: Operand) -> Any:
        (logits, temperature, index), shapes = (x.data for x in operands), self.result(*operands)
        if logits.size == 0:
            return jax.tree.map(jnp.zeros_like, shapes)
        order = self.has_entropy + self.serves_temperature
        peak, total, *sums = routines.logit_moments(logits, temperature, order)
        divisor = jnp.where(total == 0, 1, total)
        mean, square = [x / divisor for x in sums] + [0 * total] * (2 - order)
        # No sign can come out wrong: the total is at least the peak's own weight of 1, and no gap is positive.
        log_probs = (picked(logits, index) - peak) / temperature - jnp.log(divisor)
        summary = Summary(peak, total, mean, square - mean * mean)
        results = jnp.where(index < logits.shape[-1], log_probs, 0), jnp.log(divisor) - mean, summary
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), results, shapes)

    def before_backward(self, wanted: Wanted) -> "LogProbs":
        return dataclasses.replace(self, serves_temperature=wanted[1] is not None)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        batch = joint_batch(*operands[:2])
        return operands, [Vectors(jax.lax.stop_gradient(_undo_broadcast(x, batch))) for x in result[2]]

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        operands, summary = residuals
        summed = None if wanted[0] is None else summed_axes(wanted[0], joint_batch(*operands))
        gradient = LogitsGradient(self.backend, summed, wanted[1] is not None)
        return [*apply(gradient, *operands, Vectors(cotangent[0]), Vectors(cotangent[1]), *summary), None]
