"""The model for training: documents packed into one row, a scan over checkpointed layers, and a fused output layer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from examples.llama import model
from examples.llama.model import Config, FeedForward, Weights

NO_LABEL = -100
# The backward pass computes each layer again from its input, except for attention, whose results it keeps.
SAVE_ATTENTION = jax.checkpoint_policies.save_only_these_names("jbs.attention")


class Batch(NamedTuple):
    """Documents end to end, and then padding. Each field is [tokens], and only its values change between steps."""

    tokens: Any
    labels: Any  # the next token, or NO_LABEL where that is not to be learned
    positions: Any  # where each token is in its own document
    documents: Any  # the row where each token's document starts, or -1 for padding


def empty_batch(size: int) -> Batch:
    return Batch(*(np.full(size, padding, np.int32) for padding in (0, NO_LABEL, 0, -1)))


def append(batch: Batch, at: int, tokens: Any, labels: Any, first_position: int = 0) -> int:
    """Writes a document into the batch from row `at` on. Returns the row after it."""
    for field, values in zip(batch, (tokens, labels, first_position + np.arange(len(tokens)), at), strict=True):
        field[at : at + len(tokens)] = values
    return at + len(tokens)


def hidden_states(
    config: Config,
    weights: Weights,
    batch: Batch,
    attend: Callable[..., jax.Array],
    dtype: jnp.dtype,
    *,
    policy: Callable[..., bool] = SAVE_ATTENTION,
    feed_forward: FeedForward = model.mlp,
) -> jax.Array:
    """The input of the output layer, [tokens, width], computed in `dtype`. Each layer calls `attend(q, k, v)`."""
    rotation = model.rotation_at(config, batch.positions)

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def layer(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        attended = attend(*model.before_attention(config, w, x, rotation))
        return model.after_attention(config, w, x, attended, feed_forward), None

    # The lookup comes before the cast, so that the gradients of a frequent token add up in the weights' precision.
    x = weights["embedding"][batch.tokens].astype(dtype)
    x, _ = jax.lax.scan(layer, x, model.cast(weights["layers"], dtype))
    return model.rms_norm(x, weights["norm"], config.norm_epsilon)


def attention_within_documents(batch: Batch) -> Callable[..., Any]:
    return functools.partial(jbs.attention, mask=jbs.masks.segments(batch.documents), is_causal=True)


def loss(config: Config, weights: Weights, batch: Batch, dtype: jnp.dtype) -> jax.Array:
    """The mean cross-entropy of the labels."""
    hidden = hidden_states(config, weights, batch, attention_within_documents(batch), dtype)
    head = model.head(config, weights).astype(dtype)
    return jbs.linear_cross_entropy(hidden, head, batch.labels, transpose_weight=True)
