"""The portable backend of paged attention: launches the decoding kernel, the prefill kernel, and their merges."""

from collections.abc import Sequence

import jax

from jbs.core import device
from jbs.launch.kernel import launch
from jbs.launch.persistent import launch_persistent
from jbs.ops.attention.paged import config as configs
from jbs.ops.attention.paged.kernel_arguments import PagedPass, results_of
from jbs.ops.attention.paged.problem import PagedProblem
from jbs_kernels.attention import specs
from jbs_kernels.attention.paged import paged_decode_kernel, paged_merge_kernel, paged_prefill_kernel


def forward(problem: PagedProblem) -> tuple[jax.Array, jax.Array]:
    if not configs.has_prefill(problem):
        return decode(problem)[:2]
    work = PagedPass.of(problem, configs.for_prefill(problem, device.target()))
    (inputs, call), results = work.arguments(), decode(problem, work)
    results = launch(paged_prefill_kernel, inputs, out=results, programs=work.programs, config=work.config, CALL=call)
    return merged(work, call, results)[:2]


def decode(problem: PagedProblem, *later: PagedPass) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Serves the sequences with few new tokens. Returns the results, for the `later` launch to finish."""
    work = PagedPass.of(problem, configs.for_decode(problem, device.target()))
    (inputs, call), out = work.arguments(), results_of(work, *later)
    results = launch(paged_decode_kernel, inputs, out=out, programs=work.programs, config=work.config, CALL=call)
    return merged(work, call, results)


def merged(work: PagedPass, call: specs.Call, results: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The results, with the rows of the split tile rows filled in."""
    (out, lse, partials), spec = results, work.spec
    if spec.split_items:
        config, lists = configs.for_merge(work.problem, spec), (work.work_list.items, work.work_list.counts)
        blocks = min(spec.split_items // 2, spec.tile_rows) * work.matrices * -(-spec.rows // config.block_m)
        out, lse = launch_persistent(
            paged_merge_kernel, *lists, partials, out=(out, lse), work_tiles=blocks, config=config, CALL=call
        )
    return out, lse, partials
