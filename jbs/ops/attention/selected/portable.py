"""The portable backend: picks the kernels of selected attention, and launches those of `top_keys`."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.kernel import launch
from jbs.ops.attention.problem import Shapes, Statistics
from jbs.ops.attention.selected import by_block, by_token, ranking
from jbs.ops.attention.selected import config as configs
from jbs.ops.attention.selected.kernel_arguments import SelectedPass
from jbs.ops.attention.selected.problem import ScoringProblem, SelectedProblem
from jbs_kernels.attention.selected.specs import Scoring
from jbs_kernels.attention.selected.top_keys import key_scores_kernel, top_k_kernel


def forward(problem: SelectedProblem) -> tuple[jax.Array, jax.Array, jax.Array]:
    block = configs.forward_block(problem, device.target())
    return by_token.forward(problem) if block is None else by_block.forward(problem, block)


def backward(
    problem: SelectedProblem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    block = configs.backward_block(problem, device.target())
    if block is None:
        return by_token.backward(problem, (dout, stats), batch, wanted)
    return by_block.backward(problem, (dout, stats), batch, wanted, block)


def _top_k(scores: jax.Array, count: int) -> jax.Array:
    *rows, width = scores.shape
    out, config = jax.ShapeDtypeStruct((*rows, count), jnp.int32), configs.for_top_k(width)
    columns: jax.Array = launch(
        top_k_kernel, scores, out=out, programs=math.prod(rows), config=config, WIDTH=width, COUNT=count
    )
    return columns


@jax.numpy_rank_promotion("allow")
def top_keys(problem: ScoringProblem) -> jax.Array:
    config, rows = configs.for_key_scores(problem, device.target()), problem.k.shape[-2]
    matrices, pooling = math.prod(problem.batch[:-1]), problem.pooling
    size = configs.scored_tokens(problem)

    def scores_from(first: jax.Array) -> jax.Array:
        work, per_query = SelectedPass.of(problem, problem.batch, config), (problem.weights, problem.lse)
        inputs, call = work.arguments()
        maps = [None if x is None else work.batches.map_to(x.shape[:-2]) for x in (*per_query, problem.traced_scale)]
        scores: jax.Array = launch(
            key_scores_kernel,
            inputs,
            tuple(() if x is None else x for x in per_query),
            first.reshape(1),
            out=jax.ShapeDtypeStruct((*problem.indices.shape[:-2], size, rows), jnp.float32),
            programs=matrices * -(-size // config.block_m) * -(-rows // config.block_n),
            config=config,
            # The mask goes by the keys that the rows of `k` stand for.
            CALL=dataclasses.replace(call, k=dataclasses.replace(call.k, length=problem.shape[1])),
            SCORING=Scoring(call.k, pooling.stride, pooling.span, size, maps[0], maps[1], maps[2], problem.relu),
        )
        return scores

    return ranking.best_blocks(problem, size, scores_from, _top_k)
