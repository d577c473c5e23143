"""The forward pass of the output layer: each row's softmax statistics, reduced from the GEMM's tiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.ops.logits.gradient_terms import merged_moments
from jbs.ops.logits.vocabulary import Vocabulary
from jbs.ops.output_layer import config, epilogues
from jbs.ops.output_layer.layer import Layer
from jbs.ops.output_layer.rows import Compaction, for_each_chunk, put, take


class RowResults(NamedTuple):
    """Functions of each row's logits after the cap and the temperature, as `[..., 1]` arrays."""

    log_prob: Any
    entropy: Any
    logsumexp: Any
    mean_logit: Any


class RowStatistics(NamedTuple):
    """`[..., 1]` arrays, in the terms of `jbs.ops.logits.gradient`. The logits are those before the temperature."""

    row_max: Any
    row_sum: Any
    mean: Any
    variance: Any
    label_logit: Any
    mean_logit: Any

    @classmethod
    def of(
        cls, parts: jax.Array, epilogue: epilogues.Statistics, temperature: Any, vocabulary: Vocabulary
    ) -> "RowStatistics":
        """Merges an epilogue's reductions, on all the devices of `vocabulary`. A statistic that they lack is 0."""
        maxes, *sums = (x.T for x in parts)
        row_max, row_sum, *moments = merged_moments(maxes, sums[: epilogue.order + 1], temperature, vocabulary)
        zeros = [jnp.zeros_like(row_sum)] * 2
        mean, mean_square, *_ = [x / jnp.where(row_sum == 0, 1, row_sum) for x in moments] + zeros
        of_logits = vocabulary.sum([x.sum(-1, keepdims=True) for x in sums[epilogue.order + 1 :]])
        label_logit, logit_sum, *_ = of_logits + zeros
        mean_logit = logit_sum / vocabulary.size(epilogue.classes)
        return cls(row_max, row_sum, mean, mean_square - mean * mean, label_logit, mean_logit)

    def results(self, temperature: Any) -> RowResults:
        log_sum = jnp.log(jnp.where(self.row_sum == 0, 1, self.row_sum))
        return RowResults(
            (self.label_logit - self.row_max) / temperature - log_sum,
            log_sum - self.mean,
            jnp.where(self.row_sum == 0, -jnp.inf, self.row_max / temperature + log_sum),
            self.mean_logit / temperature,
        )


def statistics(
    layer: Layer, hidden: jax.Array, temperature: jax.Array, index: jax.Array, *, order: int, sums_logits: bool
) -> RowStatistics:
    """The statistics of the rows whose index is not negative. The others get 0."""
    epilogue, layer = epilogues.Statistics(layer.classes, layer.options.softcap, order, sums_logits), layer.aligned()
    index = layer.vocabulary.own_index(index, epilogue.classes)
    used, size = Compaction.of(index[:, 0] >= 0), min(config.STATISTICS_ROWS, len(hidden))

    def step(chunk: jax.Array, results: RowStatistics) -> RowStatistics:
        count = jnp.clip(used.length - chunk * size, 0, size)
        rows = used.chunk(chunk * size, count, size)
        row_values = take(index[:, 0], rows), take(1 / temperature[:, 0], rows)
        _, parts = layer.logits(take(hidden, rows), count, epilogue, row_values)
        found = RowStatistics.of(parts, epilogue, take(temperature, rows), layer.vocabulary)
        return RowStatistics(*(put(x, rows, values) for x, values in zip(results, found, strict=True)))

    zeros = RowStatistics(*[jnp.zeros((len(hidden), 1), jnp.float32)] * len(RowStatistics._fields))
    return for_each_chunk(layer.backend, step, zeros, -(-used.length // size), most=-(-len(hidden) // size))
