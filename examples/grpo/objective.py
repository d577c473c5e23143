"""GRPO's loss, on a row in which each group of replies shares one copy of its prompt."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from examples.llama import model, packed
from examples.llama.model import Config, Weights
from examples.serve.engine import Request

CLIP = 0.2


class Rollouts(NamedTuple):
    """Each array is [tokens]."""

    batch: packed.Batch
    prompt_starts: Any  # A reply's tokens also see the rows from here up to `prompt_stops`.
    prompt_stops: Any
    log_probs: Any  # of the labels, when they were drawn
    advantages: Any


def pack(groups: list[list[Request]], rewards: np.ndarray, size: int) -> Rollouts:
    """Lays out each group as its prompt and then its replies. `rewards` is [groups, replies].

    A prompt's last token predicts the first of each reply, so every reply starts with its own copy of it.
    """
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    batch = packed.empty_batch(size)
    rollouts = Rollouts(batch, *np.zeros((2, size), np.int32), *np.zeros((2, size), np.float32))
    at = 0
    for group, own_advantages in zip(groups, advantages, strict=True):
        *shared, last = group[0].prompt
        start, stop = at, at + len(shared)
        at = packed.append(batch, at, shared, packed.NO_LABEL)
        for request, advantage in zip(group, own_advantages, strict=True):
            rows = slice(at, at + len(request.answer))
            at = packed.append(batch, at, [last, *request.answer[:-1]], request.answer, first_position=len(shared))
            rollouts.prompt_starts[rows], rollouts.prompt_stops[rows] = start, stop
            rollouts.log_probs[rows], rollouts.advantages[rows] = request.log_probs, advantage
    return rollouts


def log_probs(config: Config, weights: Weights, rollouts: Rollouts, dtype: jnp.dtype, temperature: float) -> jax.Array:
    """Each label's log-probability, or 0 where there is none."""
    batch, rows = rollouts.batch, jnp.arange(len(rollouts.batch.tokens))
    own_tokens = jbs.masks.ranges(batch.documents, jnp.where(batch.documents >= 0, rows + 1, 0))
    mask = own_tokens | jbs.masks.ranges(rollouts.prompt_starts, rollouts.prompt_stops)
    hidden = packed.hidden_states(config, weights, batch, functools.partial(jbs.attention, mask=mask), dtype)
    head = model.head(config, weights).astype(dtype)
    return jbs.linear_log_probs(hidden, head, batch.labels, transpose_weight=True, temperature=temperature)


def loss(
    config: Config, weights: Weights, rollouts: Rollouts, dtype: jnp.dtype, temperature: float
) -> tuple[jax.Array, jax.Array]:
    """The clipped objective, and the mean distance of the trainer's log-probabilities from those of the rollouts."""
    change = log_probs(config, weights, rollouts, dtype, temperature) - rollouts.log_probs
    ratio, has_label = jnp.exp(change), rollouts.batch.labels >= 0
    gain = jnp.minimum(ratio * rollouts.advantages, ratio.clip(1 - CLIP, 1 + CLIP) * rollouts.advantages)
    return -gain.mean(where=has_label), abs(change).mean(where=has_label)
