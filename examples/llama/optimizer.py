"""A step of Adam, for any loss."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from examples.llama.model import Weights

WARM_UP_STEPS = 5
# From the weights and a batch to a scalar, and anything else that the caller wants to see.
type Loss = Callable[[Weights, Any], tuple[jax.Array, Any]]


class State(NamedTuple):
    """The weights stay in float32, because bfloat16 would round most updates away."""

    weights: Weights
    optimizer: Any


class Trainer:
    def __init__(self, loss: Loss, learning_rate: float) -> None:
        # After its warm-up the rate is constant, so a step does not depend on how many will follow.
        schedule = optax.linear_schedule(learning_rate / WARM_UP_STEPS, learning_rate, WARM_UP_STEPS - 1)
        self.loss, self.optimizer = loss, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def init(self, weights: Weights) -> State:
        return State(weights, self.optimizer.init(weights))

    def step(self, state: State, batch: Any) -> tuple[State, float, Any]:
        """Returns the next state and the loss's two results. The old state's memory is used for the new one."""
        state, (loss, extra), norm = self.compiled_step(state, batch)
        if not math.isfinite(float(loss) + float(norm)):
            raise FloatingPointError("the loss or its gradient is not finite; try a lower --learning-rate")
        return state, float(loss), extra

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="state")
    def compiled_step(self, state: State, batch: Any) -> tuple[State, Any, jax.Array]:
        results, gradients = jax.value_and_grad(self.loss, has_aux=True)(state.weights, batch)
        updates, moments = self.optimizer.update(gradients, state.optimizer)
        return State(optax.apply_updates(state.weights, updates), moments), results, optax.tree.norm(gradients)
