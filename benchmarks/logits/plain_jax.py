"""Three ways to write log-probabilities and entropy in plain JAX. XLA drops whichever result is not used."""

import jax
import jax.numpy as jnp

type Results = tuple[jax.Array, jax.Array]  # [rows, K] log-probabilities and [rows] entropy


def log_softmax(logits: jax.Array, index: jax.Array, temperature: jax.Array) -> Results:
    """As it is usually written."""
    log_probs = jax.nn.log_softmax(logits.astype(temperature.dtype) / temperature)
    return jnp.take_along_axis(log_probs, index, -1), -(jnp.exp(log_probs) * log_probs).sum(-1)


def two_reads(logits: jax.Array, index: jax.Array, temperature: jax.Array) -> Results:
    """The maximum, and then both sums."""
    row_max = jax.lax.stop_gradient(logits.max(-1, keepdims=True)).astype(jnp.float32)
    gaps = (logits.astype(jnp.float32) - row_max) * (1 / temperature)
    row_sum, weighted = jnp.exp(gaps).sum(-1), (jnp.exp(gaps) * gaps).sum(-1)
    chosen = (jnp.take_along_axis(logits, index, -1).astype(jnp.float32) - row_max) / temperature
    return chosen - jnp.log(row_sum)[:, None], jnp.log(row_sum) - weighted / row_sum


def _online(logits: jax.Array, temperature: jax.Array) -> Results:
    """The log-sum-exp and the mean of the scaled logits, by one `lax.reduce`."""

    def merge(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        factor = jnp.exp(-jnp.abs(a[0] - b[0]))
        sums = (jnp.where(a[0] > b[0], x + y * factor, y + x * factor) for x, y in zip(a[1:], b[1:], strict=True))
        return jnp.maximum(a[0], b[0]), *sums

    x = logits.astype(jnp.float32) * (1 / temperature)
    row_max, row_sum, weighted = jax.lax.reduce((x, jnp.ones_like(x), x), (-1e30, 0.0, 0.0), merge, (1,))
    return (row_max + jnp.log(row_sum))[:, None], (weighted / row_sum)[:, None]


@jax.custom_vjp
def one_read(logits: jax.Array, index: jax.Array, temperature: jax.Array) -> Results:
    """An online softmax, with its gradient written out."""
    return _forward(logits, index, temperature)[0]


def _forward(logits: jax.Array, index: jax.Array, temperature: jax.Array) -> tuple[Results, tuple[jax.Array, ...]]:
    lse, mean = _online(logits, temperature)
    chosen = jnp.take_along_axis(logits, index, -1).astype(jnp.float32) / temperature
    return (chosen - lse, (lse - mean)[:, 0]), (logits, index, temperature, lse, mean)


def _backward(kept: tuple[jax.Array, ...], cotangents: Results) -> tuple[jax.Array, None, None]:
    (logits, index, temperature, lse, mean), (g, h) = kept, cotangents
    x = logits.astype(jnp.float32) * (1 / temperature)
    dense = -jnp.exp(x - lse) * (g.sum(-1, keepdims=True) + h[:, None] * (x - mean))
    if index.shape[1] == 1:
        dense += jnp.where(index == jnp.arange(logits.shape[1])[None], g, 0)
    else:
        dense = dense.at[jnp.arange(len(logits))[:, None], index].add(g)
    return (dense * (1 / temperature)).astype(logits.dtype), None, None


one_read.defvjp(_forward, _backward)

FORMS = {"log_softmax": log_softmax, "two reads": two_reads, "one read": one_read}
