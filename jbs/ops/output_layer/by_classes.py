"""The backward pass for any cotangents, which recomputes the logits for one chunk of the vocabulary at a time.

A chunk's part of the weight's gradient is complete before the next begins, so only that part is ever in float32.
The terms are those of `jbs.ops.logits.gradient`. With `l` and `m` the cotangents of the log-sum-exp and the mean logit,

    d logits = (g + p * (l - sum(g) - h * (z - mean)) + m / V) / temperature
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.ops.output_layer import config, epilogues
from jbs.ops.output_layer.layer import Layer
from jbs.ops.output_layer.rows import Compaction, take
from jbs.ops.output_layer.statistics import RowResults, RowStatistics


class Gradients(NamedTuple):
    """One value for each of the layer's arrays, or None where that array needs no gradient."""

    hidden: Any
    weight: Any
    bias: Any


def bias_gradient(d_logits: jax.Array, count: jax.Array, factors: Any = 1.0) -> jax.Array:
    is_used = jnp.arange(len(d_logits), dtype=jnp.int32)[:, None] < count
    return jnp.where(is_used, d_logits.astype(jnp.float32) * factors, 0).sum(0)


def gradients(
    layer: Layer,
    epilogue: epilogues.Gradient,
    rows: tuple[jax.Array, jax.Array, jax.Array],
    stats: RowStatistics,
    cotangent: RowResults,
    *,
    wanted: Gradients,
) -> Gradients:
    """`rows` is (hidden, temperature, index). A row whose cotangents are all 0 takes no part."""
    used = Compaction.of(jnp.concatenate(cotangent, axis=-1).any(-1))
    total, dtype = len(used.rows), layer.weight.dtype
    height, width = config.chunk_of_classes(total, layer.classes, dtype)
    order = used.chunk(jnp.int32(0), used.length, config.round_up(total, height))
    (x, temperature, index), stats, cotangent = jax.tree.map(lambda x: take(x, order), (rows, stats, cotangent))
    g, h, lse, mean = (jnp.where(order[:, None] < total, each / temperature, 0) for each in cotangent)
    unit = _unit(x.dtype, abs(g) + 16 * abs(h) + abs(lse) + abs(mean))
    g, h, lse, mean = (each / unit for each in (g, h, lse, mean))
    row_values = [stats.row_max, 1 / temperature, (lse - g + h * stats.mean) / stats.row_sum]
    row_values += [-h / stats.row_sum] * epilogue.has_entropy
    row_values += [mean / layer.vocabulary.size(layer.classes)] * epilogue.has_mean
    # The two parts of the label's entry can nearly cancel, so it is computed in float32 and rounded once.
    at_label = epilogue.before_cap(stats.label_logit, row_values) + g
    at_label = (at_label * epilogues.cap_slope(stats.label_logit, epilogue.softcap)).astype(dtype)
    index = layer.vocabulary.own_index(index, layer.classes)
    axis, lanes, has_one_chunk = layer.options.class_axis % 2, jnp.arange(height, dtype=jnp.int32), height == total

    def of_classes(chunk: jax.Array, sums: Gradients) -> Gradients:
        first = jnp.minimum(chunk * width, layer.classes - width)
        part = new_part = layer.part(first, width).aligned()
        if layer.classes % width:  # The last chunk overlaps the one before, whose classes must not count twice.
            is_new = first + jax.lax.broadcasted_iota(jnp.int32, part.weight.shape, axis) >= chunk * width
            new_part = dataclasses.replace(part, weight=jnp.where(is_new, part.weight, 0))

        def of_rows(number: Any, sums: Gradients) -> Gradients:
            own = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=number * height, slice_size=height)
            count, (d_hidden, d_weight, d_bias) = jnp.minimum(used.length - number * height, height), sums
            (d_logits,), _ = part.logits(own(x), count, epilogue, [own(each)[:, 0] for each in row_values])
            labelled = d_logits.at[lanes, own(index)[:, 0] - first]
            d_logits = labelled.set(own(at_label)[:, 0], mode="drop", unique_indices=True, wrap_negative_indices=False)
            if part.classes > width:
                d_logits = d_logits.at[:, width:].set(0)
            if wanted.weight:
                accumulation = {} if has_one_chunk else {"into": [d_weight], "adds": number > 0}
                d_weight = part.weight_gradient(own(x), d_logits, count, d_weight.dtype, **accumulation)
            if wanted.bias:
                d_bias += bias_gradient(d_logits, count)
            if wanted.hidden:
                found = new_part.input_gradient(d_logits, count, into=[own(d_hidden)], adds=chunk > 0)
                d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, found, number * height, 0)
            return Gradients(d_hidden, d_weight, d_bias)

        is_final = has_one_chunk and dtype != jnp.float16
        d_weight = jnp.empty((1, *part.weight.shape), dtype if is_final else jnp.float32)
        found = Gradients(sums.hidden, d_weight, jnp.zeros(part.classes, jnp.float32))
        chunks = jnp.maximum(-(-used.length // height), 1)  # The first writes zeros even if it has no rows.
        found = (
            of_rows(jnp.int32(0), found) if has_one_chunk else jax.lax.fori_loop(jnp.int32(0), chunks, of_rows, found)
        )

        def written(whole: jax.Array | None, values: jax.Array, axis: int) -> jax.Array | None:
            if whole is None:
                return None
            values = jax.lax.slice_in_dim(values * unit, 0, width, axis=axis).astype(whole.dtype)
            return jax.lax.dynamic_update_slice_in_dim(whole, values, first, axis)

        return Gradients(found.hidden, written(sums.weight, found.weight[0], axis), written(sums.bias, found.bias, 0))

    sums = Gradients(
        jnp.empty(x.shape, jnp.float32) if wanted.hidden else None,
        jnp.empty(layer.weight.shape, dtype) if wanted.weight else None,
        jnp.empty(layer.classes, jnp.float32) if wanted.bias else None,
    )
    sums = jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-layer.classes // width)), of_classes, sums)
    return sums._replace(hidden=take(sums.hidden[:total], used.positions) * unit if wanted.hidden else None)


def _unit(dtype: Any, bounds: jax.Array) -> Any:
    """The unit in which the logits' gradient is stored. In float16 the small entries would otherwise underflow."""
    if dtype != jnp.float16:
        return 1.0
    _, exponent = jnp.frexp(bounds.max(where=bounds < jnp.inf, initial=0))
    return jnp.ldexp(jnp.float32(1), jnp.maximum(exponent - 15, -100))
