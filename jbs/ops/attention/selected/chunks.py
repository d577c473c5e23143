"""The loop over chunks of selections that bounds the partial results, and the sums of dK and dV that it carries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.derivative import summed_to
from jbs.launch.kernel import launch
from jbs.ops.attention.problem import Shapes
from jbs.ops.attention.selected import config as configs
from jbs.ops.attention.selected.problem import SelectedProblem
from jbs_kernels.attention.selected.inverted import selected_carries_kernel
from jbs_kernels.attention.selected.specs import Selections


def partial_dtype(problem: SelectedProblem) -> Any:
    """float16 lacks the range for a part of a sum."""
    return jnp.dtype(jnp.bfloat16 if problem.q.dtype == jnp.bfloat16 else jnp.float32)


def for_each_chunk[State](spec: Selections, update: Callable[[jax.Array, State], State], state: State) -> State:
    """Runs `state = update(first selection, state)` on each chunk, in order. The last may reach past the selections."""

    def step(chunk: jax.Array, state: State) -> State:
        return update(chunk.reshape(1) * spec.chunk, state)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-spec.total // spec.chunk)), step, state)


def inverted(lists: jax.Array, first: jax.Array, spec: Selections) -> tuple[jax.Array, jax.Array]:
    """Sorts the pairs of a chunk's lists by block. Returns the blocks, numbered across all matrices, and the pairs.

    The sort is stable, so every sum over a block's pairs has one order.
    """
    matrices = (first + jnp.arange(spec.chunk, dtype=jnp.int32)) // (spec.total // spec.matrices)
    blocks = jnp.where(lists < spec.num_blocks, matrices[:, None] * spec.num_blocks + lists, spec.all_blocks).ravel()
    blocks, pairs = jax.lax.sort((blocks, jnp.arange(blocks.size, dtype=jnp.int32)), num_keys=1, is_stable=True)
    return blocks, pairs


def new_sums(spec: Selections) -> jax.Array:
    return jnp.zeros((spec.all_blocks + spec.slices, spec.block * spec.width), jnp.float32)


def with_carries(sums: jax.Array, blocks: jax.Array, spec: Selections) -> jax.Array:
    config = configs.for_carries(sums.shape[-1])
    programs = spec.slices * -(-sums.shape[-1] // config.block_n)
    summed: jax.Array = launch(selected_carries_kernel, blocks, out=sums, programs=programs, config=config, SEL=spec)
    return summed


def gradients(
    problem: SelectedProblem, dq: jax.Array, sums: jax.Array, batch: Shape, spec: Selections, wanted: Shapes
) -> dict[str, jax.Array]:
    """The wanted gradients, each summed over the batch axes along which its array was broadcast."""
    by_key = sums[: spec.all_blocks].reshape((*batch[:-1], -1, spec.width))[..., : problem.shape[1], :].swapaxes(-3, -2)
    whole = {"q": dq[0], "k": by_key[..., : problem.head_dim], "v": by_key[..., problem.head_dim :]}
    return {name: summed_to(whole[name], x.shape[:-4]).astype(x.dtype).reshape(x.shape) for name, x in wanted.items()}
