"""Launches the kernels that work block by block, through the inverted selection."""

from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.kernel import launch
from jbs.ops.attention.problem import Cotangent, Shapes
from jbs.ops.attention.selected import chunks
from jbs.ops.attention.selected import config as configs
from jbs.ops.attention.selected.kernel_arguments import SelectedPass
from jbs.ops.attention.selected.problem import SelectedProblem
from jbs.ops.attention.selected.selections import distinct, refined
from jbs_kernels.attention.selected import by_block as kernels
from jbs_kernels.attention.selected.specs import Selections


def _chunked(problem: SelectedProblem, batch: Shape, block: int, head_dim: int) -> tuple[Selections, Any]:
    """The chunks, and the shape of one's partial results."""
    dtype, group = chunks.partial_dtype(problem), problem.heads[1]
    whole = configs.selections(problem, batch, block)
    spec = configs.in_chunks(problem, whole, group * head_dim * dtype.itemsize, device.target())
    return spec, jax.ShapeDtypeStruct((spec.pairs * group, head_dim), dtype)


def _lists(problem: SelectedProblem, batch: Shape, spec: Selections) -> tuple[jax.Array, jax.Array]:
    """Each selection's blocks, with its unused slots last, and their number. Empty lists fill the last chunk."""
    blocks = jnp.sort(distinct(problem.indices, -(-problem.shape[1] // problem.block)), stable=False)
    blocks = refined(blocks, problem.block // spec.block, spec.num_blocks)
    flat = jnp.broadcast_to(blocks, (*batch[:-1], 1, *blocks.shape[-2:])).reshape(spec.total, spec.slots)
    flat = jnp.pad(flat, [(0, -spec.total % spec.chunk), (0, 0)], constant_values=spec.num_blocks)
    return flat, (flat < spec.num_blocks).sum(-1, dtype=jnp.int32)


def _inverted(lists: jax.Array, first: jax.Array, spec: Selections) -> tuple[jax.Array, jax.Array]:
    return chunks.inverted(jax.lax.dynamic_slice_in_dim(lists, first[0], spec.chunk), first, spec)


def forward(problem: SelectedProblem, block: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    spec, outs = _chunked(problem, problem.batch, block, problem.head_dim_v)
    config = configs.by_block(problem, block, device.target())
    merging = configs.for_merge(problem)
    inputs, call = SelectedPass.of(problem, problem.batch, config).arguments()
    lists, counts = _lists(problem, problem.batch, spec)
    per_row = jax.ShapeDtypeStruct(outs.shape[:1], jnp.float32)
    common: dict[str, Any] = {"CALL": call, "SEL": spec}

    def update(first: jax.Array, results: Any) -> Any:
        inverted = _inverted(lists, first, spec)
        kernel, out = kernels.selected_by_block_kernel, (outs, per_row, per_row)
        partials = launch(kernel, inputs, (*inverted, first), out=out, programs=spec.slices, config=config, **common)
        kernel, programs = kernels.selected_merge_kernel, -(-spec.chunk * call.group // merging.block_m)
        return launch(kernel, (counts, first), partials, out=results, programs=programs, config=merging, **common)

    results = tuple(jnp.empty(x.shape, x.dtype) for x in (problem.output, problem.per_query, problem.per_query))
    out, row_max, row_sum = chunks.for_each_chunk(spec, update, results)
    return out, row_max, row_sum


def backward(
    problem: SelectedProblem, cotangent: Cotangent, batch: Shape, wanted: Shapes, block: int
) -> dict[str, jax.Array]:
    spec, dqs = _chunked(problem, batch, block, problem.head_dim)
    config = configs.by_block_backward(problem, block, device.target())
    summing = configs.for_sum_dq(problem)
    work = SelectedPass.of(problem, batch, config, cotangent)
    inputs, call = work.arguments()
    statistics = work.packed_statistics(cotangent[1], call)
    lists, counts = _lists(problem, batch, spec)
    common: dict[str, Any] = {"CALL": call, "SEL": spec}

    def update(first: jax.Array, state: Any) -> Any:
        inverted = _inverted(lists, first, spec)
        kernel, arguments = kernels.selected_by_block_backward_kernel, (inputs, (*inverted, first), statistics)
        sums, partials = launch(kernel, *arguments, out=state[1:], programs=spec.slices, config=config, **common)
        kernel, programs = kernels.selected_sum_dq_kernel, -(-spec.chunk * call.group // summing.block_m)
        dq = launch(kernel, (counts, first), partials, out=state[0], programs=programs, config=summing, **common)
        return dq, chunks.with_carries(sums, inverted[0], spec), partials

    initial = jnp.empty(work.results[0].shape, problem.q.dtype), chunks.new_sums(spec), jnp.empty(dqs.shape, dqs.dtype)
    dq, sums, _ = chunks.for_each_chunk(spec, update, initial)
    return chunks.gradients(problem, dq, sums, batch, spec, wanted)
