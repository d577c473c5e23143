"""The Operations that convert and transpose.

`ToSparse` and `ToDense` are each other's gradients, and `Transpose` is its own.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand, dense_result, joint_batch, sparse_result
from jbs.core.operation import LinearOperation, Wanted, after_summing, apply, summed_axes
from jbs.ops.convert.dispatch import implementation
from jbs.sparse import padding


class ToSparse(LinearOperation):
    """Gathers the blocks of a dense operand that the second operand's layout stores."""

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        source, out = operands
        return sparse_result(joint_batch(source, out), out.pattern, source.data.dtype).data

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        source, out = operands[0], Operand(self.result(*operands), operands[1].layout)
        if source.data.size == 0:
            return padding.clean(jnp.zeros(out.data.shape, out.data.dtype), out.pattern)
        return implementation(backend, out).to_sparse(source, out)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        summed = summed_axes(wanted[0] or (), cotangent.shape[:-3])
        zero = Operand(jnp.zeros((1, 1), cotangent.dtype))
        return [apply(ToDense(self.backend, summed), Operand(cotangent, residuals), zero), None]


@dataclasses.dataclass(frozen=True)
class ToDense(LinearOperation):
    """Makes a sparse operand dense, and sums it over the batch axes `summed`. The second operand is the 1 x 1 fill."""

    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x = operands[0]
        return dense_result(after_summing(joint_batch(*operands), self.summed), x.shape, x.data.dtype).data

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        x, fill, out = *operands, Operand(self.result(*operands))
        if x.data.size == 0 or 0 in joint_batch(x):
            return padding.poison(
                jnp.broadcast_to(fill.data, out.data.shape), padding.overflow(out.data_batch, x.layout)
            )
        return implementation(backend, x).to_dense(x, fill, out)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, blocks, fill = residuals, None, None
        if wanted[0] is not None:
            blocks = apply(ToSparse(self.backend), Operand(cotangent), Operand(None, layout))
            blocks = jnp.broadcast_to(blocks, jnp.broadcast_shapes(wanted[0], blocks.shape[:-3]) + blocks.shape[-3:])
        if wanted[1] is not None:
            zeros = Operand(jnp.zeros((layout.capacity, *layout.block), bool), layout)
            absent = apply(ToDense(self.backend), zeros, Operand(jnp.ones((1, 1), bool)))
            fill = jnp.where(absent, cotangent, 0).sum((-2, -1), keepdims=True)
            fill = padding.poison(fill, padding.overflow(fill.shape[:-2], layout))
        return [blocks, fill]


class Transpose(ToSparse):
    """Transposes a sparse operand. The second operand holds the layout of the result."""

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        x, out = operands[0], Operand(self.result(*operands), operands[1].layout)
        return implementation(backend, x).transpose(x, out)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout, operands[1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, transposed = residuals
        return [apply(self, Operand(cotangent, transposed), Operand(None, layout)), None]
