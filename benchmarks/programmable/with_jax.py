"""Times jbs, Tokamax and cuDNN, in bfloat16. Results are checked on the last head of every batch entry."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.attention.with_jax import inputs, passes
from benchmarks.attention.workloads import CUDNN, HEADS, PASSES, REFERENCE_ROWS, TOKAMAX, document_ids
from benchmarks.harness import channel
from benchmarks.harness.results import JBS, PORTABLE, Record
from benchmarks.harness.with_jax import cudnn_attention, normal, portable, record
from benchmarks.programmable.workloads import (
    ALIBI,
    BIAS,
    CAP,
    CAUSAL,
    DOCUMENTS,
    DROPOUT,
    DROPOUT_RATE,
    FROM_MOD,
    NEIGHBOURS,
    POSITIONS,
    RANGES,
    SCORE_MOD,
    SOFT_CAP,
    WORKLOADS,
    captured,
    is_near,
    score_mod,
)
from jbs import masks

Attend = Callable[..., jax.Array]  # of q, k, v and a workload's operand

_QUICK_TO_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def operand_of(name: str) -> Any:
    """What a workload takes beside q, k and v. It is an argument of the jitted call, so its values are traced."""
    length = WORKLOADS[name].length
    if name == CAUSAL:
        return jnp.arange(length), jnp.arange(length)
    if name == DOCUMENTS:
        ids = document_ids(length)
        return jnp.asarray(ids), jnp.asarray(np.searchsorted(ids, ids)), jnp.arange(1, length + 1)
    if name == DROPOUT:
        return jax.random.key(0)
    return normal(4, (1, HEADS, length, length)) if name == BIAS else jax.device_put(captured(name))


def options_of(name: str, form: str, operand: Any) -> dict[str, Any]:
    """The arguments with which `jbs.attention` does a workload in that form."""
    if name == DOCUMENTS:
        ids, start, stop = operand
        return {"mask": masks.ranges(start, stop) if form == RANGES else masks.causal() & masks.segments(ids)}
    if name == NEIGHBOURS:
        return {"mask": masks.from_mod(lambda b, h, i, j: is_near(i, j))}
    if name == BIAS:
        return {"bias": operand}
    if form == FROM_MOD:
        return {"mask": masks.from_mod(lambda b, h, i, j: j <= i)}
    if form == POSITIONS:
        return {"is_causal": True, "q_positions": operand[0], "kv_positions": operand[1]}
    built_in: dict[str, dict[str, Any]] = {
        CAUSAL: {},
        SOFT_CAP: {"softcap": CAP},
        ALIBI: {"alibi_slopes": operand},
        DROPOUT: {"dropout_rate": DROPOUT_RATE, "dropout_key": operand},
    }
    if form == SCORE_MOD or name not in built_in:
        return {"is_causal": True, "score_mod": score_mod(name, jnp, operand)}
    return {"is_causal": True, **built_in[name]}


def ours(name: str, form: str = "") -> Attend:
    return lambda q, k, v, operand: jbs.attention(q, k, v, **options_of(name, form, operand))


def last_head(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x[..., -1, :], arrays)


def kept_weights(shape: Sequence[int], key: jax.Array) -> jax.Array:
    """The `[batch, queries, keys]` weights of the last head that dropout keeps, read back through one-hot values."""
    batch, length, _, size = shape

    @jax.jit
    def columns(start: int, key: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(jnp.arange(length) - start, size, dtype=jnp.bfloat16)
        v = jnp.broadcast_to(one_hot[:, None], shape)
        return last_head(ours(DROPOUT)(jnp.zeros_like(v), jnp.zeros_like(v), v, key)) != 0

    kept = np.concatenate([columns(start, key) for start in range(0, length, size)], -1)
    dropped = 1 - np.count_nonzero(kept) / (batch * length * (length + 1) / 2)
    if abs(dropped - DROPOUT_RATE) > 0.005:
        raise AssertionError(f"dropout at a rate of {DROPOUT_RATE} dropped {dropped:.3f} of the weights")
    return jnp.asarray(kept)


def dense(name: str, arrays: Sequence[jax.Array], operand: Any) -> list[Any]:
    """The last head's results of `PASSES`, in float32. For dropout, `operand` is the kept weights."""
    work = WORKLOADS[name]
    sees, b, j = work.sees(jnp.asarray), jnp.arange(work.batch)[:, None], jnp.arange(work.length)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, operand: Any) -> jax.Array:
        @jax.checkpoint
        def row(i: jax.Array) -> jax.Array:
            products = jnp.einsum("bd,bjd->bj", q[:, i], k) * work.size**-0.5
            scores = score_mod(name, jnp, operand)(products, b, HEADS - 1, i, j)
            weights = jax.nn.softmax(jnp.where(sees(i, j), scores, -jnp.inf))
            if name == DROPOUT:
                weights = jnp.where(operand[:, i], weights / (1 - DROPOUT_RATE), 0)
            return jnp.einsum("bj,bjd->bd", weights, v)

        return jax.lax.map(row, j, batch_size=min(work.length, REFERENCE_ROWS)).swapaxes(0, 1)

    def results(arrays: Sequence[jax.Array], operand: Any) -> list[Any]:
        heads = [x.astype(jnp.float32) for x in last_head(arrays)]
        out, gradients = (fn(*heads, operand) for fn in passes(attend, work.learns))
        return [out, (*gradients[:3], *last_head(gradients[3:]))]

    compiled = jax.jit(results).lower(arrays, operand).compile(_QUICK_TO_COMPILE)
    with channel.alone():  # If it were left in the GPU's queue, it would disturb another worker's timing.
        return jax.block_until_ready(compiled(arrays, operand))


class Problem:
    """A workload's operands, and the results that every library must give for them."""

    def __init__(self, name: str) -> None:
        self.name, self.work = name, WORKLOADS[name]
        arrays, operand = inputs(self.work.batch, self.work.length, self.work.size), operand_of(name)
        self.args = (*arrays, operand)
        self.expected = dense(name, arrays, kept_weights(arrays[0].shape, operand) if name == DROPOUT else operand)

    def time(self, attend: Attend, library: str, form: str = "", steps: Sequence[str] = PASSES) -> None:
        for step, fn, wanted in zip(PASSES, passes(attend, self.work.learns), self.expected, strict=True):
            if step in steps:
                record(Record(f"{self.name}, {step}", library, form), fn, self.args, wanted, part=last_head)


def time_jbs(name: str) -> None:
    problem = Problem(name)
    for form in problem.work.forms:
        with portable() if form == PORTABLE else contextlib.nullcontext():
            problem.time(ours(name, form), JBS, form)


def cudnn() -> None:
    Problem(BIAS).time(lambda q, k, v, bias: cudnn_attention(q, k, v, bias=bias), CUDNN)


def tokamax(tiles: str) -> None:
    """The soft cap, with those of Tokamax's forms that have these tiles."""
    from benchmarks.attention import tokamax_forms

    problem = Problem(SOFT_CAP)

    def capped(kernel: Attend) -> Attend:
        return lambda q, k, v, _: kernel(q, k, v, mask=tokamax_forms.mask_of("causal"), logits_soft_cap=CAP)

    for form, (kernel, steps) in tokamax_forms.forms(problem.work.size).items():
        if form.startswith(tiles):
            problem.time(capped(kernel), TOKAMAX, form, steps)
