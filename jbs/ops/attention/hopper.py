"""The triton backend: launches Hopper's persistent attention kernels, or falls back to the portable ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.core import device, inspection
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import descriptor, matrix_descriptor
from jbs.ops.attention import portable
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.hopper_config import Result, for_hopper, for_nan_retry
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Cotangent, Problem, Shapes, Statistics
from jbs_kernels.attention.combine import attention_round_dq_kernel
from jbs_kernels.attention.hopper_backward import hopper_attention_dkv_kernel, hopper_attention_dq_kernel
from jbs_kernels.attention.hopper_backward_fused import hopper_attention_dqkv_kernel
from jbs_kernels.attention.hopper_dq_writer import BOX_COLUMNS
from jbs_kernels.attention.hopper_forward import hopper_attention_kernel
from jbs_kernels.attention.nan_retry import attention_nan_retry_kernel
from jbs_kernels.attention.specs import Call, Inputs, TokenArray
from jbs_kernels.hopper.wgmma import WGMMA_M

_NAMES: dict[Result, str] = {
    "out": "attention's forward pass",
    "dq": "attention's gradient of q",
    "dkv": "attention's gradients of k and v",
    "dqkv": "the single backward kernel that reproducible=False allows",
}


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    batches = Batches(problem.batch, problem.batch)
    config = _config(problem, batches, "out")
    if config is None:
        return portable.forward(problem)
    run = _HopperLaunch(problem, batches, config)
    per_query = run.launch(hopper_attention_kernel, out=(problem.per_query,) * 2)
    out, row_max, row_sum = run.retry_nans(*per_query)
    return out.reshape(problem.output.shape), row_max, row_sum


def backward(
    problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    gradients = _fused_gradients(problem, dout, stats, batch, wanted)
    for side in portable.split_by_kernel({} if gradients else wanted):
        batches = portable.kernel_batches(problem, batch, side)
        config = _config(problem, batches, "dq" if "q" in side else "dkv")
        if config is None:
            continue
        if "q" in side:
            results, stats = _query_gradient(problem, dout, stats, batches, config)
        else:
            run = _HopperLaunch(problem, batches, config, True, (dout, stats))
            run.launch(hopper_attention_dkv_kernel)
            results = run.retry_nans()
        gradients |= portable.sum_partials(results, batches, side)
    rest = {name: x for name, x in wanted.items() if name not in gradients}
    return gradients | portable.backward(problem, dout, stats, batch, rest)


def _config(problem: Problem, batches: Batches, result: Result) -> AttentionConfig | None:
    """The config of Hopper's kernel for that result, or None after telling `kernels_used` why there is none."""
    config = for_hopper(problem, batches, result, device.target())
    if isinstance(config, str):
        if result != "dqkv" or not problem.reproducible:  # The two separate kernels are a fast path too.
            inspection.refuse(_NAMES[result], config)
        return None
    return config


def _query_gradient(
    problem: Problem, dout: jax.Array, stats: Statistics, batches: Batches, config: AttentionConfig
) -> tuple[list[jax.Array], Statistics]:
    """Computes dQ. Also returns the statistics with the kernel's `delta`, which saves XLA a pass over `dout`."""
    shape = (*batches.joint, 1, problem.shape[0])
    dout, out = jnp.broadcast_arrays(dout, stats.out)
    # The kernel takes `dlse` in the place of `delta`. The NaN retry then takes the `delta` that the kernel wrote.
    run = _HopperLaunch(
        problem, batches, config, False, (dout, stats._replace(delta=jnp.broadcast_to(stats.dlse, shape)))
    )
    delta = run.launch(hopper_attention_dq_kernel, out, out=jax.ShapeDtypeStruct(shape, jnp.float32))
    lse, _, *others = run.inputs.statistics
    run.inputs = run.inputs._replace(statistics=(lse, delta, *others))
    return run.retry_nans(), stats._replace(delta=delta)


def _fused_gradients(
    problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    """dQ, dK and dV from the fused kernel, or {} if that is not faster."""
    if not wanted.keys() >= set("qkv"):
        return {}
    queries, keys = portable.split_by_kernel(wanted)
    batches, q_batches = portable.kernel_batches(problem, batch, keys), Batches(batch, batch)
    config = _config(problem, batches, "dqkv")
    if config is None:
        return {}
    # Each tile of dQ has a counter, and its sums fill several boxes.
    tiles = q_batches.matrices * -(-problem.shape[0] // config.block_n)
    columns = problem.head_dim + -problem.head_dim % BOX_COLUMNS.value
    box = config.block_n * BOX_COLUMNS.value // 256, 256
    boxes = jax.ShapeDtypeStruct((tiles * columns // BOX_COLUMNS.value, *box), jnp.float32)
    run = _HopperLaunch(problem, batches, config, True, (dout, stats), tiles, boxes)
    sums = run.results.pop()
    run.launch(hopper_attention_dqkv_kernel, matrix_descriptor(sums, box, swizzle=0))
    gradients = portable.sum_partials(run.retry_nans(), batches, keys)

    rounding = _HopperLaunch(problem, q_batches, AttentionConfig(64, 64), False, (dout, stats))
    args = tuple(rounding.inputs), jax.freeze(sums), jax.freeze(run.counters), rounding.counters, *rounding.results
    work = rounding.work
    constants = {"CALL": rounding.call, "COLUMNS": columns, "FIRST_TURN": num_counters(run.work)}
    launch(attention_round_dq_kernel, *args, out=(), programs=work.programs, config=work.config, **constants)
    return gradients | portable.sum_partials(rounding.retry_nans(), q_batches, queries)


class _HopperLaunch:
    """One launch of a Hopper kernel, with its work counter, its NaN flags and the buffers that TMA writes."""

    def __init__(
        self,
        problem: Problem,
        batches: Batches,
        config: AttentionConfig,
        kv_major: bool = False,
        cotangent: Cotangent | None = None,
        more_counters: int = 0,
        *more_results: jax.ShapeDtypeStruct,
    ) -> None:
        self.work = Pass(problem, batches, config, kv_major, cotangent, for_hopper=True)
        raw_inputs, self.call = self.work.arguments()
        self.inputs = Inputs(*raw_inputs)
        self.counters, *self.results = allocate(
            jax.tree.leaves(raw_inputs[:4]), num_counters(self.work) + more_counters, *self.work.results, *more_results
        )

    def launch(self, kernel: Any, *extras: Any, out: Any = ()) -> Any:
        inputs, call, config = self.inputs, self.call, self.work.config
        queries, keys, block_n = (inputs.q, inputs.dout), (inputs.k, inputs.v), config.block_n
        resident = _descriptors(keys if self.work.kv_major else queries, call.resident, WGMMA_M.value)
        if config.loads_directly:
            resident = tuple(chunks[config.held_chunks :] for chunks in resident)
        streamed = _descriptors(queries if self.work.kv_major else keys, call.streamed, block_n)
        if call.dout is None:  # A work tile needs only its own part of the values.
            streamed = streamed[0], streamed[1][: len(call.v.widths) // config.num_slices]
        if self.work.kv_major:  # Statistic 3 is the lse in base 2, and statistic 1 is delta.
            streamed += (_statistics_descriptor(inputs.statistics[3], inputs.statistics[1], block_n),)
        if call.staged is not None:
            tile = (block_n, WGMMA_M.value) if self.work.kv_major else (WGMMA_M.value, block_n)
            streamed += (matrix_descriptor(inputs.score[call.staged], tile),)
        results = self.results
        if not config.stores_directly:  # A second descriptor of the same Ref would write to a copy.
            results = [chunks[0] for chunks in _descriptors(results, call.results, WGMMA_M.value)]
        args = tuple(inputs), resident, streamed, self.counters, tuple(results), *extras
        work_tiles = self.work.programs * config.num_slices
        return launch_persistent(kernel, *args, out=out, work_tiles=work_tiles, config=config, CALL=call)

    def retry_nans(self, *per_query: jax.Array) -> list[jax.Array]:
        """Runs the NaN retry. Returns the results, followed by the forward pass's `per_query` arrays."""
        results = *self.results, *map(jax.new_ref, per_query)
        return nan_retry(self.work, tuple(self.inputs), self.call, self.counters, *results)


def num_counters(work: Pass) -> int:
    """The work counter and the NaN flags: see `jbs_kernels.attention.nan_retry`."""
    return 2 + work.programs


def nan_retry(work: Pass, inputs: tuple[Any, ...], call: Call, counters: jax.Ref, *results: jax.Ref) -> list[jax.Array]:
    """Recomputes the tile rows that a Hopper kernel flagged in `counters`, and returns the finished results."""
    config, constants = for_nan_retry(work.problem, work.config), {"CALL": call, "FLAGGED": work.config}
    launch_persistent(
        attention_nan_retry_kernel, inputs, counters, results, work_tiles=work.programs, config=config, **constants
    )
    return [jax.freeze(result) for result in results]


def _descriptors(arrays: Sequence[Any], specs: Sequence[TokenArray | None], rows: int) -> tuple[Any, ...]:
    """A descriptor for each chunk of each array."""
    return tuple(
        tuple(token_descriptor(x, spec, (rows, width)) for width in spec.widths)
        for x, spec in zip(arrays, specs, strict=True)
        if spec
    )


def token_descriptor(x: Any, spec: TokenArray, tile: Pair) -> Any:
    """A TMA descriptor that views `[batch, tokens, heads * head_dim]` as `[batch, heads, tokens, head_dim]`."""
    width = spec.heads * spec.head_dim
    shape = (x.size // (spec.length * width), spec.heads, spec.length, spec.head_dim)
    return descriptor(x, shape, (spec.length * width, spec.head_dim, width, 1), tile)


def _statistics_descriptor(lse: jax.Array, delta: jax.Array, block_n: int) -> Any:
    """A TMA descriptor with two rows for each batch-head, the lse in base 2 and `delta`, padded to whole tiles."""
    rows = jnp.concatenate([jnp.broadcast_to(lse, delta.shape), delta], axis=-2)
    rows = jnp.pad(jax.lax.collapse(rows, 0, -1), ((0, 0), (0, -delta.shape[-1] % block_n)))
    return descriptor(rows, rows.shape, (rows.shape[1], 1), (1, block_n), swizzle=0)
