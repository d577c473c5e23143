"""What the output layer's GEMM does with each tile of logits, in plain JAX and as the kernels' epilogues.

A shifted logit is `(logit - row_max) * scale`, where `scale` is 1 over the temperature.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.ops.logits.gradient_terms import LOWEST, clamp_shifted, moments_of
from jbs.ops.ragged_dot.problem import Arrays


def capped(products: jax.Array, softcap: float | None) -> jax.Array:
    return products if softcap is None else softcap * jnp.tanh(products / softcap)


def cap_slope(logits: jax.Array, softcap: float | None) -> Any:
    """The derivative of `capped`, given its result."""
    return 1.0 if softcap is None else 1 - jnp.square(logits / softcap)


def _is_approximate(softcap: float | None, dtype: Any) -> bool:
    """Whether the kernels may take a faster tanh, which changes a logit by at most 2^-15."""
    return softcap is not None and softcap <= 128 and dtype.itemsize == 2


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Takes each row's index and scale, and reduces its logits. Columns from `classes` on are padding.

    The reductions are the maximum, the sum of `exp(shifted) * shifted**n` for each n up to `order`, the logit at the
    index and, if `sums_logits`, the sum of the logits. If each row has a third value, an offset, the epilogue also
    stores `exp((logit - offset) * scale)` times the cap's slope.
    """

    classes: int
    softcap: float | None
    order: int
    sums_logits: bool

    def __call__(self, tiles: Arrays, row_values: Arrays) -> tuple[Arrays, Arrays]:
        (index, scale, *offsets), padding = row_values, tiles[0].shape[1] - self.classes
        logits = capped(tiles[0][:, : self.classes], self.softcap)
        row_max = logits.max(-1, keepdims=True, initial=LOWEST)
        moments = moments_of((logits - row_max) * scale, self.order)
        at_index = jnp.take_along_axis(logits, index, -1, mode="fill", fill_value=0)[:, 0]
        stored = [jnp.exp((logits - x) * scale) * cap_slope(logits, self.softcap) for x in offsets]
        reductions = [row_max[:, 0], *moments, at_index, *[logits.sum(-1)] * self.sums_logits]
        return [jnp.pad(x, [(0, 0), (0, padding)]) for x in stored], reductions

    def for_kernels(self, dtype: Any) -> Any:
        from jbs_kernels.logits import epilogues

        return epilogues.Statistics(**dataclasses.asdict(self), is_approximate=_is_approximate(self.softcap, dtype))


@dataclasses.dataclass(frozen=True)
class Gradient:
    """Stores `exp(shifted) * (constant + slope * shifted) + uniform`, times the cap's slope.

    Each row has its maximum, its scale and `constant`, then `slope` if `has_entropy` and `uniform` if `has_mean`.
    """

    softcap: float | None
    has_entropy: bool
    has_mean: bool

    def __call__(self, tiles: Arrays, row_values: Arrays) -> tuple[Arrays, Arrays]:
        logits = capped(tiles[0], self.softcap)
        return [self.before_cap(logits, row_values) * cap_slope(logits, self.softcap)], []

    def before_cap(self, logits: jax.Array, row_values: Arrays) -> jax.Array:
        row_max, scale, factor = row_values[:3]
        shifted = (logits - row_max) * scale
        factor = factor + row_values[3] * clamp_shifted(shifted) if self.has_entropy else factor
        return jnp.exp(shifted) * factor + (row_values[-1] if self.has_mean else 0)

    def for_kernels(self, dtype: Any) -> Any:
        from jbs_kernels.logits import epilogues

        return epilogues.Gradient(**dataclasses.asdict(self), is_approximate=_is_approximate(self.softcap, dtype))
