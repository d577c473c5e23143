"""The loss together with its gradients, from one chunk of rows at a time, without recomputing the logits.

The gradient of a row's logits is `exp(logit - offset)` times a factor for the row, except at the label. The first GEMM
stores those exponentials, and the factor, which is known only when the row is complete, is applied to the rows of the
other two GEMMs. So no pass of its own reads the chunk. bfloat16 has the exponent range of float32, and any offset near
the row's maximum will do. The offsets are estimated from a few classes, and a chunk with a bad one is done again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.ops.common.einsum import einsum_float32
from jbs.ops.output_layer import config, epilogues
from jbs.ops.output_layer.by_classes import Gradients, bias_gradient
from jbs.ops.output_layer.layer import Layer
from jbs.ops.output_layer.rows import Compaction, for_each_chunk, put, take
from jbs.ops.output_layer.statistics import RowResults, RowStatistics

_SAMPLED_CLASSES = 128
# How far an offset may be from its row's maximum. The factors and the sums then stay far from float32's limits.
_MAX_GAP = 32


class Loss(NamedTuple):
    """The cross-entropy's options, as arrays that broadcast to the rows. `label_smoothing` may be None."""

    label_smoothing: Any
    z_loss: Any

    @property
    def is_smoothed(self) -> bool:
        return self.label_smoothing is not None

    def of(self, rows: RowResults) -> jax.Array:
        """Each row's loss."""
        losses = -rows.log_prob
        if self.is_smoothed:
            terms = (1 - self.label_smoothing, losses), (self.label_smoothing, rows.logsumexp - rows.mean_logit)
            losses = sum(weighted(share, term) for share, term in terms)
        return losses + self.z_loss * jnp.square(jnp.where(jnp.isfinite(rows.logsumexp), rows.logsumexp, 0))


def weighted(weights: Any, values: jax.Array) -> jax.Array:
    """The product, in which a weight of 0 hides a value that is not finite."""
    return weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)


class _State(NamedTuple):
    exponentials: jax.Array  # the buffer that each chunk overwrites
    losses: jax.Array
    sums: Gradients  # with the rows that are used at the front, and room for a chunk's padding


def loss_and_gradients(
    layer: Layer, loss: Loss, hidden: jax.Array, labels: jax.Array, weights: jax.Array, *, wanted: Gradients
) -> tuple[jax.Array, Gradients]:
    """Each row's loss, and the float32 gradients of their weighted sum. All but `hidden` are `[rows, 1]`."""
    epilogue, padded = epilogues.Statistics(layer.classes, layer.options.softcap, 0, loss.is_smoothed), layer.aligned()
    used, size = Compaction.of(labels[:, 0] >= 0), config.rows_per_chunk(len(hidden), layer.classes, hidden.dtype)
    # Even chunks, because a short one would take as long to add to the weight's gradient.
    chunks = jnp.maximum(-(-used.length // size), 1)  # The first writes the gradient even if it is 0.
    height = jnp.clip(config.round_up(-(-used.length // chunks), config.TILE), 1, size)
    estimates = layer.vocabulary.max(_estimated_maxima(layer, hidden))
    own_labels = layer.vocabulary.own_index(labels, layer.classes)

    def step(chunk: jax.Array, state: _State) -> _State:
        count = jnp.clip(used.length - chunk * height, 0, height)
        rows = used.chunk(chunk * height, count, size)
        arrays = hidden, own_labels, weights, estimates, loss
        x, index, shares, offsets, own_loss = jax.tree.map(lambda each: take(each, rows), arrays)
        offsets, exponentials, parts = _exponentials(padded, epilogue, x, count, index, offsets, state.exponentials)
        stats = RowStatistics.of(parts, epilogue, 1.0, layer.vocabulary)

        factors, at_label = _factors(stats, offsets, shares, own_loss, layer.options.softcap)
        lanes = jnp.arange(size, dtype=jnp.int32)
        exponentials = exponentials.at[lanes, index[:, 0]].set(
            at_label[:, 0].astype(x.dtype), mode="drop", unique_indices=True
        )
        d_hidden, d_weight, d_bias = state.sums
        if wanted.hidden:
            found = padded.input_gradient(exponentials, count) * factors
            d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, found, chunk * height, 0)
        if wanted.weight:
            scaled = (x.astype(jnp.float32) * factors).astype(x.dtype)
            accumulation = {"into": [d_weight], "adds": chunk > 0}
            d_weight = padded.weight_gradient(scaled, exponentials, count, jnp.float32, **accumulation)
        if wanted.bias:
            d_bias += bias_gradient(exponentials, count, factors)
        losses = put(state.losses, rows, own_loss.of(stats.results(1.0)))
        return _State(exponentials, losses, Gradients(d_hidden, d_weight, d_bias))

    length = len(hidden) + size * (size < len(hidden))
    sums = Gradients(
        jnp.empty((length, hidden.shape[1]), jnp.float32) if wanted.hidden else None,
        jnp.empty((1, *padded.weight.shape), jnp.float32) if wanted.weight else None,
        jnp.zeros(padded.classes, jnp.float32) if wanted.bias else None,
    )
    state = _State(jnp.empty((size, padded.classes), hidden.dtype), jnp.zeros(labels.shape, jnp.float32), sums)
    state = for_each_chunk(layer.backend, step, state, chunks, most=-(-len(hidden) // size))
    d_hidden, d_weight, d_bias = state.sums
    sums = Gradients(
        take(d_hidden[: len(hidden)], used.positions) if wanted.hidden else None,
        jax.lax.slice(d_weight[0], (0, 0), layer.weight.shape) if wanted.weight else None,
        d_bias[: layer.classes] if wanted.bias else None,
    )
    if loss.is_smoothed:
        sums = _with_smoothing(sums, layer, hidden, jnp.where(labels >= 0, weights, 0) * loss.label_smoothing)
    return state.losses, sums


def _exponentials(
    layer: Layer,
    epilogue: epilogues.Statistics,
    x: jax.Array,
    count: jax.Array,
    index: jax.Array,
    estimates: jax.Array,
    buffer: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A chunk's offsets, its exponentials and the epilogue's reductions. A bad estimate takes a second try."""

    def attempt(count: jax.Array, offsets: jax.Array, *into: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        row_values = index[:, 0], jnp.ones(len(x), jnp.float32), offsets[:, 0]
        (exponentials,), parts = layer.logits(x, count, epilogue, row_values, into)
        return offsets, exponentials, parts

    _, exponentials, parts = first = attempt(count, estimates, buffer)
    row_max = layer.vocabulary.max(parts[0].max(0)[:, None])
    is_padding = jnp.arange(len(x), dtype=jnp.int32)[:, None] >= count
    is_done = ((abs(row_max - estimates) <= _MAX_GAP) | is_padding).all()
    if layer.backend == "xla":  # It ignores `into`, so a try with no rows would lose the first.
        return jax.lax.cond(is_done, lambda: first, lambda: attempt(count, row_max))
    # A branch would wait for the host, which takes longer than a launch with no rows.
    return attempt(jnp.where(is_done, 0, count), jnp.where(is_done, estimates, row_max), exponentials, parts)


def _estimated_maxima(layer: Layer, hidden: jax.Array) -> jax.Array:
    """They are coarsely rounded, so that they hardly ever depend on the order in which XLA sums."""
    sample, options = layer.part(0, min(_SAMPLED_CLASSES, layer.classes)), layer.options
    products = einsum_float32(
        "td,vd->tv" if options.transposed else "td,dv->tv", hidden, sample.weight, options.precision
    )
    products = products if sample.bias is None else products + sample.bias[None].astype(jnp.float32)
    found = epilogues.capped(products, options.softcap).max(-1, keepdims=True)
    return jnp.where(jnp.isfinite(found), 8 * jnp.floor(found / 8 + 0.25), 0) + 24


def _factors(
    stats: RowStatistics, offsets: jax.Array, weights: jax.Array, loss: Loss, softcap: float | None
) -> tuple[jax.Array, jax.Array]:
    """Each row's factor, and what its label's entry must hold for that factor."""
    results, total = stats.results(1.0), stats.row_sum * jnp.exp(stats.row_max - offsets)
    of_softmax = 1 + 2 * loss.z_loss * results.logsumexp
    of_softmax = jnp.where(of_softmax == 0, 2.0**-25, of_softmax)
    of_label = 1 - loss.label_smoothing if loss.is_smoothed else 1
    at_label = (jnp.exp(results.log_prob) - of_label / of_softmax) * total
    at_label *= epilogues.cap_slope(stats.label_logit, softcap)
    return jnp.where(total == 0, 0, weights * of_softmax / total), jnp.where(total == 0, 0, at_label)


def _with_smoothing(sums: Gradients, layer: Layer, hidden: jax.Array, shares: jax.Array) -> Gradients:
    """Without a cap, label smoothing takes the same amount, `shares / V`, from the gradient of each logit of a row."""
    axis, each = layer.options.class_axis, shares / layer.vocabulary.size(layer.classes)
    terms = Gradients(
        weighted(each, layer.weight.sum(axis, jnp.float32)[None]),
        jnp.expand_dims(weighted(each, hidden.astype(jnp.float32)).sum(0), axis),
        each.sum(),
    )
    return Gradients(*(None if x is None else x - term for x, term in zip(sums, terms, strict=True)))
