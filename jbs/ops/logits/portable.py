"""Launches the online softmax kernels, and combines the statistics of a row's splits."""

import math

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import device
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.logits import config as configs
from jbs.ops.logits.gradient_terms import DenseTerms, SparseTerms, gather_logits, merged_moments
from jbs_kernels.logits.online_softmax import logit_gradient_kernel, logit_moments_kernel
from jbs_kernels.logits.specs import Rows


def logit_moments(logits: jax.Array, temperature: jax.Array, order: int) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(logits.shape[:-1], temperature.shape[:-1])
    rows = _describe(logits, batch, is_written=False)
    config = configs.for_logit_moments(rows, device.target())
    splits = launch(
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
    split_maxes, *moments = jnp.unstack(splits, axis=-1)
    moments = [x * math.log(2) ** power for power, x in enumerate(moments)]
    return merged_moments(split_maxes, moments, temperature)


def logit_gradient(logits: jax.Array, terms: DenseTerms, sparse: SparseTerms) -> jax.Array:
    batch = terms.row_max.shape[:-1]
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
        TERMS=terms.row_max.shape[-1],
    )
    # The dense and sparse parts can nearly cancel at a selected index. That entry is therefore recomputed in float32
    # and rounded once, rather than added to the kernel's rounded result.
    return sparse.scatter_into(dense, terms.evaluate(gather_logits(logits, sparse.index)) + sparse.values)


def _describe(logits: jax.Array, batch: Shape, is_written: bool) -> Rows:
    """The spec of `logits` broadcast to `batch`. If the kernel writes rows, they must be aligned as its input is."""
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
