"""Softmax along the rows of a block-sparse matrix."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jbs import backends, checks, padding
from jbs.array import BlockSparse, checked
from jbs.backends.operand import Operand, joint_batch, sparse_result
from jbs.masks.kinds import Causal
from jbs.masks.mask import MaskLike, as_mask, lower
from jbs.masks.rule import Rule
from jbs.ops.operation import Operation, Wanted, apply
from jbs.ops.spread import line_sums, spread
from jbs.sharding import batched


def softmax(x: BlockSparse, *, where: MaskLike | None = None) -> BlockSparse:
    """Softmax along each row, over its stored entries, computed in float32.

    A row with nothing to normalise (no stored entry, or only masked ones and -inf) gives zeros.

    Args:
        x: `[..., M, N]`, in float32, bfloat16 or float16.
        where: Any mask that `attention` takes, with the last batch axis of `x` as the heads. The entries
            that it excludes give 0, whatever they hold.

    Example:
        >>> x = jbs.to_sparse(jnp.zeros((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.softmax(x, where=jbs.masks.causal()))[17, 15:19]
        Array([0. , 0.5, 0.5, 0. ], dtype=float32)
    """
    checks.floating("x", checked("x", x).dtype)
    mask = None if where is None else as_mask("where", where)
    if mask is None or isinstance(mask, Causal):
        return BlockSparse(apply(Softmax(backends.choice(), mask is not None), Operand(x.blocks, x.layout)), x.layout)
    rule = lower(mask, x.layout.shape)
    checks.adds_no_axis("where", rule.batch_shape, "x", x.shape[:-2])
    checks.broadcast_batches(x=x.shape[:-2], where=rule.batch_shape)
    return BlockSparse(_masked(Softmax(backends.choice(), False), x, rule), x.layout)


@functools.partial(jax.jit, static_argnums=0)
@batched(None, 3, 2, gives=3)
def _masked(operation: "Softmax", x: BlockSparse, rule: Rule) -> jax.Array:
    """Masked on both sides of the softmax, so that NaN at an excluded entry reaches neither it nor its gradient."""
    if x.blocks.size == 0 or 0 in rule.shape:
        return apply(operation, Operand(x.blocks, x.layout))
    rank = max(x.blocks.ndim, len(rule.batch_shape) + 3)
    (rows, columns), block = x.layout.coordinates, x.layout.block
    visible = padding.with_rank(rule.visible(rows * block[0], columns * block[1], block), rank)
    y = apply(operation, Operand(jnp.where(visible, padding.with_rank(x.blocks, rank), -jnp.inf), x.layout))
    flags = padding.any_flag(y.shape[:-3], rule.overflow + padding.overflow_flags(x.layout))
    return padding.poison(jnp.where(visible, y, 0), flags)


@dataclasses.dataclass(frozen=True)
class Softmax(Operation):
    """`y = softmax(x)`."""

    causal: bool

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[0].pattern, operands[0].data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        out = Operand(self.result(*operands), operands[0].layout)
        if 0 in out.shape:
            return padding.clean(jnp.zeros(out.data.shape, out.data.dtype), out.pattern)
        routine = routines.softmax if len(operands) == 1 else routines.softmax_gradient
        return routine(*operands, out, self.causal)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return Operand(result, operands[0].layout)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        gradient = SoftmaxGradient(self.backend, self.causal)
        return [apply(gradient, residuals, Operand(cotangent, residuals.layout))]


class SoftmaxGradient(Softmax):
    """`y * (g - sum(y * g))` along rows: the gradient of `y = softmax(x)` for a cotangent `g`."""

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout = residuals[0].layout
        rows, columns = padding.positions(layout, cotangent.ndim)

        def visible(blocks: jax.Array) -> jax.Array:
            blocks = jnp.broadcast_to(blocks, cotangent.shape).astype(jnp.float32)
            return padding.clean(jnp.where(columns <= rows, blocks, 0) if self.causal else blocks, layout)

        y, g, h = visible(residuals[0].data), visible(residuals[1].data), visible(cotangent)

        def expectation(blocks: jax.Array) -> jax.Array:
            sums = line_sums(self.backend, Operand(y * blocks, layout))
            return spread(self.backend, sums, layout)

        mean_h = expectation(h)
        gradients = (h * (g - expectation(g)) - g * mean_h, y * (h - mean_h))
        return [gradient.astype(cotangent.dtype) for gradient in gradients]
