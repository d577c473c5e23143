"""Launches the two passes over logits."""

import math

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.logits import config as configs
from jbs.ops.logits.gradient_terms import Picks, Terms, floored, picked
from jbs_kernels.logits.online_softmax import logit_gradient_kernel, logit_moments_kernel
from jbs_kernels.logits.specs import Rows


def logit_moments(logits: jax.Array, temperature: jax.Array, order: int) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(logits.shape[:-1], temperature.shape[:-1])
    rows = _describe(logits, batch, is_written=False)
    config = configs.for_logit_moments(rows, device.target())
    parts = launch(
        logit_moments_kernel,
        logits,
        temperature,
        out=jax.ShapeDtypeStruct((*batch, config.num_splits, order + 2), jnp.float32),
        programs=-(-rows.count // config.block_m) * config.num_splits,
        config=config,
        X=rows,
        TEMPERATURE_MAP=Batches(batch, batch).map_to(temperature.shape[:-1]),
        ORDER=order,
    )
    peaks, *sums = jnp.unstack(parts, axis=-1)
    sums = [x * math.log(2) ** power for power, x in enumerate(sums)]
    if config.num_splits == 1:
        return [peaks, *sums]
    # Each part's gaps drop from its own peak to the row's, and their powers expand binomially.
    peak = peaks.max(-1, keepdims=True)
    drop = floored((peaks - peak) / temperature)
    lowered = (sum(math.comb(n, k) * drop ** (n - k) * sums[k] for k in range(n + 1)) for n in range(order + 1))
    return [peak, *((x * jnp.exp(drop)).sum(-1, keepdims=True) for x in lowered)]


def logit_gradient(logits: jax.Array, terms: Terms, picks: Picks) -> jax.Array:
    batch = terms.peak.shape[:-1]
    rows = _describe(logits, batch, is_written=True)
    config = configs.for_logit_gradient(rows)
    dense = launch(
        logit_gradient_kernel,
        logits,
        jnp.stack(terms, axis=-1),
        out=jax.ShapeDtypeStruct((*batch, rows.length), logits.dtype),
        programs=-(-rows.count // config.block_m) * config.num_splits,
        config=config,
        X=rows,
        TERMS=terms.peak.shape[-1],
    )
    # A picked entry is worked out afresh, not added to: its two parts can nearly cancel, so it is rounded only once.
    return picks.written(dense, terms.at(picked(logits, picks.index)) + picks.values)


def _describe(logits: jax.Array, batch: Shape, is_written: bool) -> Rows:
    """`logits`, broadcast to `batch`. If as many rows are written, the two must agree on where vectors begin."""
    batches, length, vector = Batches(batch, batch), logits.shape[-1], 16 // logits.dtype.itemsize
    if length < 16 * vector or (is_written and batch != logits.shape[:-1]):
        vector = math.gcd(vector, length)
    return Rows(
        count=batches.matrices,
        length=length,
        data_map=batches.map_to(logits.shape[:-1]),
        wide=batches.matrices * length > checks.MAX_EXTENT,
        vector=vector,
    )
