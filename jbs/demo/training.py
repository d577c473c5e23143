"""The demo's training loop: Adam, in one jitted step."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jbs.demo.model import Model, Params

type State = tuple[Params, Params, Params]  # the parameters and Adam's two moments

_BETAS = (0.9, 0.98)


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: Model
    batch: int
    steps: int
    learning_rate: float


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(recipe: Recipe, state: State, text: jax.Array, step: jax.Array) -> tuple[State, jax.Array]:
    params, mean, square = state
    # The layouts are static, so the gradient has the parameters' own structure, BlockSparse included.
    loss, gradient = jax.value_and_grad(recipe.model.loss)(params, text)
    progress = step / recipe.steps
    rate = recipe.learning_rate * jnp.minimum(10 * progress, 1.1 - progress)
    rate *= jnp.sqrt(1 - _BETAS[1] ** step) / (1 - _BETAS[0] ** step)
    mean = jax.tree.map(lambda m, g: _BETAS[0] * m + (1 - _BETAS[0]) * g, mean, gradient)
    square = jax.tree.map(lambda s, g: _BETAS[1] * s + (1 - _BETAS[1]) * g * g, square, gradient)
    params = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-9), params, mean, square)
    return (params, mean, square), loss


def _windows(text: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(text, context + 1)[starts]


def train(
    recipe: Recipe, params: Params, text: np.ndarray, report: Callable[[int, float], None] | None = None
) -> tuple[Params, float]:
    """Returns the trained parameters, and the tokens per second after the first step, which compiles."""
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, params)
    state, context = (jax.tree.map(jnp.copy, params), zeros(), zeros()), recipe.model.context
    starts = np.random.default_rng(0).integers(len(text) - context, size=(recipe.steps, recipe.batch))
    for step, batch in enumerate(starts, 1):
        state, loss = _step(recipe, state, _windows(text, batch, context), np.float32(step))
        if step == 1:
            loss.block_until_ready()
            start = time.perf_counter()
        if report and (step == 1 or step % max(recipe.steps // 10, 1) == 0):
            report(step, float(loss))
    jax.block_until_ready(state)
    return state[0], (recipe.steps - 1) * recipe.batch * context / (time.perf_counter() - start)


_loss = jax.jit(Model.loss, static_argnums=0)


def evaluate(recipe: Recipe, params: Params, text: np.ndarray) -> float:
    """The loss on eight batches of windows, spread evenly over `text`."""
    context = recipe.model.context
    starts = np.linspace(0, len(text) - context - 1, 8 * recipe.batch, dtype=int).reshape(8, -1)
    return float(np.mean([_loss(recipe.model, params, _windows(text, batch, context)) for batch in starts]))
