"""Launches the kernels that work token by token, on lists of single keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.kernel import launch
from jbs.launch.persistent import launch_persistent
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.portable import merged_splits
from jbs.ops.attention.problem import Cotangent, Shapes
from jbs.ops.attention.selected import chunks
from jbs.ops.attention.selected import config as configs
from jbs.ops.attention.selected.kernel_arguments import SelectedPass
from jbs.ops.attention.selected.problem import SelectedProblem
from jbs.ops.attention.selected.selections import distinct
from jbs_kernels.attention.selected.by_token import selected_by_token_kernel, selected_keys_kernel
from jbs_kernels.attention.selected.by_token_backward import (
    selected_dkv_kernel,
    selected_dq_kernel,
    selected_dscores_kernel,
)
from jbs_kernels.attention.selected.hopper_latent import hopper_selected_latent_kernel
from jbs_kernels.attention.selected.inverted import selected_segment_sum_kernel
from jbs_kernels.attention.selected.specs import Selections

type Lists = tuple[jax.Array, ...]

_KEY_BYTES = 4


def _lister(work: SelectedPass, problem: SelectedProblem, spec: Selections) -> Callable[[jax.Array], Lists]:
    """Returns the function that lists the keys of the chunk which starts at a selection."""
    (inputs, call), blocks = work.arguments(), distinct(problem.indices, -(-problem.shape[1] // problem.block))
    out = jax.ShapeDtypeStruct((spec.chunk, spec.slots), jnp.int32), jax.ShapeDtypeStruct((spec.chunk,), jnp.int32)
    constants = {"CALL": call, "SEL": spec, "BLOCKS": work.batches.map_to(blocks.shape[:-2]), "BLOCK": problem.block}
    config = configs.for_keys(spec.slots)

    def lists_from(first: jax.Array) -> Lists:
        arguments = inputs, blocks, first
        lists = launch(selected_keys_kernel, *arguments, out=out, programs=spec.chunk, config=config, **constants)
        return *lists, first

    return lists_from


def forward(problem: SelectedProblem, hopper: AttentionConfig | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs the portable kernel, or Hopper's if it is given a config."""
    spec = configs.in_chunks(problem, configs.selections(problem, problem.batch, 1), _KEY_BYTES, device.target())
    config = hopper or configs.by_token(problem, device.target())
    work = SelectedPass.of(problem, problem.batch, config, for_hopper=hopper is not None)
    (inputs, call), lists_from = work.arguments(), _lister(work, problem, spec)
    indices = spec.chunk * -(-call.group // config.block_m) * config.num_splits

    def update(first: jax.Array, results: Any) -> Any:
        arguments = inputs, lists_from(first)
        common: dict[str, Any] = {"out": results, "config": config, "CALL": call, "SEL": spec}
        if hopper is None:
            return launch(selected_by_token_kernel, *arguments, programs=indices, **common)
        return launch_persistent(hopper_selected_latent_kernel, *arguments, work_tiles=indices, WORK=indices, **common)

    results = tuple(jnp.empty(x.shape, x.dtype) for x in work.forward_results)
    return merged_splits(work, *chunks.for_each_chunk(spec, update, results))


def backward(problem: SelectedProblem, cotangent: Cotangent, batch: Shape, wanted: Shapes) -> dict[str, jax.Array]:
    whole, dtype, group = configs.selections(problem, batch, 1), chunks.partial_dtype(problem), problem.heads[1]
    pair_bytes = _KEY_BYTES + whole.width * dtype.itemsize + 2 * group * problem.q.dtype.itemsize
    spec = configs.in_chunks(problem, whole, pair_bytes, device.target())
    (of_scores, of_dq, of_dkv), summing = (
        configs.by_token_backward(problem, device.target()),
        configs.for_segment_sum(spec.width),
    )
    work = SelectedPass.of(problem, batch, of_scores, cotangent)
    inputs, call = work.arguments()
    statistics = work.packed_statistics(cotangent[1], call)
    lists_from = _lister(work, problem, spec)
    scores = jax.ShapeDtypeStruct((spec.chunk, group, spec.slots), problem.q.dtype)
    per_pair = jax.ShapeDtypeStruct((spec.pairs, spec.width), dtype)

    def update(first: jax.Array, state: Any) -> Any:
        lists = lists_from(first)

        def run(kernel: Any, *arrays: jax.Array, out: Any, each: int, config: configs.SlicedConfig) -> Any:
            arguments, programs = (inputs, lists, *arrays), spec.chunk * each * config.num_slices
            return launch(kernel, *arguments, out=out, programs=programs, config=config, CALL=call, SEL=spec)

        (dq, sums), tiles = state, -(-group // of_scores.block_m) * -(-spec.slots // of_scores.block_n)
        weights, dscores = run(selected_dscores_kernel, statistics, out=(scores, scores), each=tiles, config=of_scores)
        if "q" in wanted:
            dq = run(selected_dq_kernel, dscores, out=dq, each=-(-group // of_dq.block_m), config=of_dq)
        if wanted.keys() - {"q"}:
            inverted, tiles = chunks.inverted(lists[0], first, spec), -(-spec.slots // of_dkv.block_m)
            partials = run(selected_dkv_kernel, weights, dscores, out=per_pair, each=tiles, config=of_dkv)
            kernel, programs = selected_segment_sum_kernel, spec.slices * -(-spec.width // summing.block_n)
            sums = launch(kernel, inverted, partials, out=sums, programs=programs, config=summing, SEL=spec)
            sums = chunks.with_carries(sums, inverted[0], spec)
        return dq, sums

    initial = jnp.empty(work.results[0].shape, problem.q.dtype), chunks.new_sums(spec)
    dq, sums = chunks.for_each_chunk(spec, update, initial)
    return chunks.gradients(problem, dq, sums, batch, spec, wanted)
