"""The triton backend of paged attention: Hopper's persistent kernel for prefill and MLA, and else the portable ones."""

from typing import Any

import jax

from jbs.core import device, inspection
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import descriptor
from jbs.ops.attention.hopper import nan_retry, num_counters, token_descriptor
from jbs.ops.attention.paged import config as configs
from jbs.ops.attention.paged import portable
from jbs.ops.attention.paged.kernel_arguments import PagedPass, results_of
from jbs.ops.attention.paged.problem import PagedProblem
from jbs_kernels.attention.hopper_forward import hopper_paged_attention_kernel
from jbs_kernels.attention.hopper_paged_kv import BOX_COLUMNS
from jbs_kernels.attention.specs import TokenArray
from jbs_kernels.hopper.wgmma import WGMMA_M


def forward(problem: PagedProblem) -> tuple[jax.Array, jax.Array]:
    if problem.v is not None and not configs.has_prefill(problem):
        return portable.forward(problem)
    chosen = configs.for_hopper(problem, device.target())
    if isinstance(chosen, str):
        inspection.refuse("paged attention's prefill" if problem.v is not None else "paged attention's MLA", chosen)
        return portable.forward(problem)
    work = PagedPass.of(problem, chosen, for_hopper=True)
    inputs, call = work.arguments()
    if problem.v is None:
        counters, *results = allocate([problem.q, problem.k], num_counters(work), *results_of(work))
    else:
        decoded = portable.decode(problem, work)
        counters, *results = *allocate(decoded[:1], num_counters(work)), *map(jax.new_ref, decoded)

    queries = tuple(token_descriptor(problem.q, work.packed(call.q), (WGMMA_M.value, n)) for n in call.q.widths)
    pools = tuple(
        _pool_descriptor(x, spec, work) for x, spec in ((problem.k, call.k), (problem.v, call.v)) if x is not None
    )
    args = inputs, (queries,), pools, counters, tuple(results)
    launch_persistent(hopper_paged_attention_kernel, *args, work_tiles=work.programs, config=work.config, CALL=call)
    return portable.merged(work, call, nan_retry(work, inputs, call, counters, *results))[:2]


def _pool_descriptor(pool: jax.Array, spec: TokenArray, work: PagedPass) -> Any:
    """A TMA descriptor that views a pool as `[pages, heads, page size, head_dim]`."""
    page_size, width = work.problem.pool.page_size, spec.heads * spec.head_dim
    shape = spec.length // page_size, spec.heads, page_size, spec.head_dim
    box = min(page_size, work.config.block_n), BOX_COLUMNS.value
    return descriptor(pool, shape, (page_size * width, spec.head_dim, width, 1), box)
