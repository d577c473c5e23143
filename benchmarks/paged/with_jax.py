"""Times jbs in turns with FlashAttention-4. Tables and lengths are traced, so each call lists its own work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.attention.workloads import FLASH
from benchmarks.harness import channel, timing
from benchmarks.harness.guest import Guest
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import contender, memory_of, normal, relative_error
from benchmarks.paged.workloads import APPEND, CONTIGUOUS, FOR_FLASH, GROUPS, MLA, PREFILL, RAGGED, WORKLOADS, Workload


@functools.cache
def array(seed: int, shape: tuple[int, ...], dtype: str = "bfloat16") -> jax.Array:
    return normal(seed, shape) if dtype == "bfloat16" else array(seed, shape).astype(dtype)


def paged(work: Workload, slots: jax.Array) -> jax.Array:
    return slots.reshape(-1, work.page, *slots.shape[1:])


def contenders_of(name: str) -> list[timing.Contender]:
    work = WORKLOADS[name]
    q, k = array(0, work.q_shape), array(1, work.slots_shape, work.cached)
    v = k if work.value_size else array(2, work.slots_shape, work.cached)
    expected = work.expected(q, k, v, lambda x: np.asarray(x, np.float32))
    scale = jnp.ones(work.key_heads) if k.dtype.itemsize == 1 else None
    tables = jax.device_put((work.table, np.array(work.calls, np.int32), work.starts if work.counts else None))

    def calls(q: jax.Array, k: jax.Array, v: jax.Array, scale: Any, tables: Any) -> list[jax.Array]:
        (table, lengths, starts), values = tables, None if work.value_size else paged(work, v)
        options = {"k_scale": scale, "v_scale": scale, "value_size": work.value_size}
        return [jbs.paged_attention(q, paged(work, k), values, table, x, starts, **options) for x in lengths]

    def part(results: list[jax.Array]) -> jax.Array:
        return jnp.stack([x[work.checked_rows, -1] for x in results])

    amount = work.operations if work.counts or name == MLA[128] else work.cached_entries * k.dtype.itemsize
    found = [contender(Record(name, JBS, amount=amount), calls, (q, k, v, scale, tables), expected, part=part)]
    if name == PREFILL:
        args = q, *(paged(work, x)[work.table[0]].reshape(x.shape) for x in (k, v))
        label = Record(name, JBS, CONTIGUOUS, amount=amount)
        found.append(contender(label, lambda *x: [jbs.attention(*x, is_causal=True)], args, expected, part=part))
    return found


def group(name: str) -> None:
    flash = Guest("paged.with_torch.flash", name) if channel.torch_python() and name in FOR_FLASH else None
    contenders = [x for work in GROUPS[name] for x in contenders_of(work)]
    with channel.reporting(f"{name} | {FLASH}"):
        contenders += flash.contenders() if flash else ()
    timing.record_in_turns(contenders)


def append() -> None:
    """One new token for each of the ragged sequences, into a donated pool."""
    work = WORKLOADS[RAGGED]
    pool, new = paged(work, normal(1, work.slots_shape)), normal(0, (len(work.table), *work.slots_shape[1:]))
    tables, last = jax.device_put((work.table, np.array(work.calls[0], np.int32))), np.array(work.calls[0]) - 1
    step = jax.jit(jbs.append_to_pages, donate_argnums=0).lower(pool, new, *tables).compile()

    def call() -> jax.Array:
        nonlocal pool
        pool = step(pool, new, *tables)
        return pool

    def measure() -> dict[str, Any]:
        written = call()[work.table[np.arange(len(last)), last // work.page], last % work.page]
        return {"error": relative_error(written, new), "seconds": timing.median_seconds(call, jax.block_until_ready)}

    channel.attempt(Record(APPEND, JBS, **memory_of(step)), measure)
