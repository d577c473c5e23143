"""Launches Hopper's kernels for attention and its gradients, or hands the work to the portable ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.core import device, inspection
from jbs.launch.describe import Batches
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import descriptor
from jbs.ops.attention import portable, problem
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.hopper_config import Result, for_hopper
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Problem, Statistics
from jbs_kernels.attention.hopper_backward import hopper_attention_dkv_kernel, hopper_attention_dq_kernel
from jbs_kernels.attention.hopper_backward_fused import hopper_attention_dqkv_kernel
from jbs_kernels.attention.hopper_forward import hopper_attention_kernel
from jbs_kernels.attention.nan_retry import attention_nan_retry_kernel
from jbs_kernels.attention.specs import Call, Heads, Inputs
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
    run = _Run(problem, batches, config)
    per_query = run.launch(hopper_attention_kernel, out=(problem.per_query,) * 2)
    out, peak, total = run.mended(*per_query)
    return out.reshape(problem.output.shape), peak, total


def backward(
    problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: problem.Shapes
) -> dict[str, jax.Array]:
    gradients = _fused_gradients(problem, g, kept, batch, wanted)
    for side in portable.sides({} if gradients else wanted):
        batches = portable.side_batches(problem, batch, side)
        config = _config(problem, batches, "dq" if "q" in side else "dkv")
        if config is None:
            continue
        if "q" in side:
            results, kept = _query_gradient(problem, g, kept, batches, config)
        else:
            run = _Run(problem, batches, config, True, (g, kept))
            run.launch(hopper_attention_dkv_kernel)
            results = run.mended()
        gradients |= portable.from_shares(results, batches, side)
    rest = {name: x for name, x in wanted.items() if name not in gradients}
    return gradients | portable.backward(problem, g, kept, batch, rest)


def _config(problem: Problem, batches: Batches, result: Result) -> AttentionConfig | None:
    """None if Hopper has no kernel for that result."""
    config = for_hopper(problem, batches, result, device.target())
    if isinstance(config, str):
        inspection.refuse(_NAMES[result], config)
        return None
    return config


def _query_gradient(
    problem: Problem, g: jax.Array, kept: Statistics, batches: Batches, config: AttentionConfig
) -> tuple[list[jax.Array], Statistics]:
    """Also returns the statistics with the mean that the kernel made, which spares XLA a pass over `g`."""
    shape = (*batches.joint, 1, problem.shape[0])
    g, out = jnp.broadcast_arrays(g, kept.out)
    # The kernel takes `to_lse` in the mean's place, and mending then takes the mean that it made.
    run = _Run(problem, batches, config, False, (g, kept._replace(mean=jnp.broadcast_to(kept.to_lse, shape))))
    mean = run.launch(hopper_attention_dq_kernel, out, out=jax.ShapeDtypeStruct(shape, jnp.float32))
    lse, _, *others = run.inputs.statistics
    run.inputs = run.inputs._replace(statistics=(lse, mean, *others))
    return run.mended(), kept._replace(mean=mean)


def _fused_gradients(
    problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: problem.Shapes
) -> dict[str, jax.Array]:
    """Those of q, k and v from one kernel that adds in any order, or none if that is not allowed or not faster."""
    if problem.reproducible or not wanted.keys() >= set("qkv") or wanted["q"].shape != problem.q.shape:
        return {}
    side = {name: wanted[name] for name in "kv"}
    batches = portable.side_batches(problem, batch, side)
    config = _config(problem, batches, "dqkv")
    if config is None:
        return {}
    run, dq = _Run(problem, batches, config, True, (g, kept)), jax.new_ref(jnp.zeros(problem.q.shape, jnp.float32))
    run.launch(hopper_attention_dqkv_kernel, _tokens(dq, run.call.q, (config.block_n, WGMMA_M.value)))
    # This kernel has no register to spare for a report. NaN from any token shows in `dq`, and all lines are mended.
    lines = portable.side_batches(problem, batch, {"q": wanted["q"]})
    queries = Pass(problem, lines, config, False, (g, kept), for_hopper=True)
    result = jax.new_ref((dq[...] * problem.scale).astype(g.dtype))
    flags = jnp.full(2 + max(queries.programs, run.work.programs), jnp.isnan(dq[...]).any(), jnp.int32)
    _mend(queries, *queries.arguments(), flags, (result,))
    _mend(run.work, run.inputs, run.call, flags, tuple(run.results))
    return portable.from_shares(list(map(jax.freeze, run.results)), batches, side) | {"q": jax.freeze(result)}


class _Run:
    """One kernel's launch, and the buffers that it writes through descriptors."""

    def __init__(
        self,
        problem: Problem,
        batches: Batches,
        config: AttentionConfig,
        flipped: bool = False,
        cotangent: portable.Cotangent | None = None,
    ) -> None:
        self.work = Pass(problem, batches, config, flipped, cotangent, for_hopper=True)
        given, self.call = self.work.arguments()
        self.inputs = Inputs(*given)
        self.tickets, *self.results = allocate(jax.tree.leaves(given[:4]), 2 + self.work.programs, *self.work.results)

    def launch(self, kernel: Any, *extras: Any, out: Any = ()) -> Any:
        inputs, call, columns = self.inputs, self.call, self.work.config.block_n
        queries, keys = (inputs.q, inputs.g), (inputs.k, inputs.v)
        own = _described(keys if self.work.flipped else queries, call.own, WGMMA_M.value)
        other = _described(queries if self.work.flipped else keys, call.other, columns)
        if self.work.flipped:
            other += (_statistics(inputs.statistics[3], inputs.statistics[1], columns),)
        results = _described(self.results, call.results, WGMMA_M.value)
        args = tuple(inputs), own, other, self.tickets, results, *extras
        return launch_persistent(
            kernel, *args, out=out, work_tiles=self.work.programs, config=self.work.config, CALL=call
        )

    def mended(self, *per_query: jax.Array) -> list[jax.Array]:
        """The results and the forward pass's `per_query`, with the lines that met NaN made again."""
        results = (*self.results, *map(jax.new_ref, per_query))
        _mend(self.work, self.inputs, self.call, self.tickets, results)
        return [jax.freeze(result) for result in results]


def _mend(work: Pass, inputs: Sequence[Any], call: Call, tickets: Any, results: tuple[jax.Ref, ...]) -> None:
    config = AttentionConfig(work.config.block_m, work.config.block_n, num_warps=8, swizzle=work.config.swizzle)
    launch_persistent(
        attention_nan_retry_kernel, tuple(inputs), tickets, results, work_tiles=work.programs, config=config, CALL=call
    )


def _described(arrays: Sequence[Any], specs: Sequence[Heads | None], rows: int) -> tuple[Any, ...]:
    return tuple(_tokens(x, heads, (rows, heads.padded)) for x, heads in zip(arrays, specs, strict=True) if heads)


def _tokens(x: Any, heads: Heads, tile: Pair) -> Any:
    width = heads.heads * heads.size
    shape = (x.size // (heads.length * width), heads.heads, heads.length, heads.size)
    return descriptor(x, shape, (heads.length * width, heads.size, width, 1), tile)


def _statistics(lse: jax.Array, mean: jax.Array, columns: int) -> Any:
    """Two rows for each matrix of `mean`, in whole tiles: the log-sum-exp in base 2, and the mean."""
    rows = jnp.concatenate([jnp.broadcast_to(lse, mean.shape), mean], axis=-2)
    rows = jnp.pad(jax.lax.collapse(rows, 0, -1), ((0, 0), (0, -mean.shape[-1] % columns)))
    return descriptor(rows, rows.shape, (rows.shape[1], 1), (1, columns), swizzle=0)
