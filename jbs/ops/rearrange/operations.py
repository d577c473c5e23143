"""The one Operation behind tile, repeat, split, merge and relayout. Its gradient is the opposite rearrangement."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, joint_batch, of_one_rank, sparse_result
from jbs.core.operation import LinearOperation, Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes, Name, divided
from jbs.ops.rearrange.dispatch import implementation
from jbs.ops.rearrange.problem import Rearrangement
from jbs.sparse import padding
from jbs_kernels.rearrange.specs import Partition


@dataclasses.dataclass(frozen=True)
class Rearrange(LinearOperation):
    """Merges a sparse operand's parts, or splits it into parts, onto the layout of a second operand.

    The parts lie along the last two batch axes, on which the whole matrix has size 1. A part that broadcasts along them
    is copied. The gradient is the opposite rearrangement, which sums those copies.

    Attributes:
        partitions: How the rows, and the columns, are divided into parts.
        merges: Whether the source holds the parts. Otherwise the result does.
        batch: The result is broadcast to this batch shape.
        summed: The batch axes that it is then summed over.
    """

    partitions: tuple[Partition, Partition]
    merges: bool
    batch: Shape = ()
    summed: tuple[int, ...] = ()

    def _joint(self, *batches: Shape) -> Shape:
        return np.broadcast_shapes(*batches, tuple(partition.parts for partition in self.partitions))

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        joint = self._joint(joint_batch(*operands), self.batch)
        batch = after_summing(joint, (*self.summed, -2, -1) if self.merges else self.summed)
        return sparse_result(batch, operands[1].pattern, operands[0].data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=(-2, -1))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, batch=divided(self.batch, parts))

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        source, out = of_one_rank(operands[0], Operand(self.result(*operands), operands[1].layout))
        problem = Rearrangement(self.partitions, self.merges, self._joint(joint_batch(*operands), self.batch))
        if 0 in (source.data.size, *source.shape, *out.shape, *problem.joint):
            flags = padding.overflow(out.data_batch, source.layout, out.layout)
            return padding.poison(jnp.zeros(out.data.shape, out.data.dtype), flags)
        return implementation(backend, source, out).rearrange(source, out, problem=problem)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout, operands[1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, g = residuals[0], Operand(cotangent, residuals[1])
        gradient_batch = np.broadcast_shapes(wanted[0] or (), layout.batch_shape)
        inverse = Rearrange(
            self.backend,
            self.partitions,
            not self.merges,
            gradient_batch,
            summed_axes(gradient_batch, self._joint(gradient_batch, g.data_batch)),
        )
        return [apply(inverse, g, Operand(None, layout)), None]
