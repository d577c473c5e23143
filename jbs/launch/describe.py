"""Builds the compile-time descriptions of operands that kernels take: shapes, strides and batch broadcasting."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand, joint_batch
from jbs.sparse import padding
from jbs.sparse.layout import Layout
from jbs_kernels.common.specs import BatchMap, BatchSchedule, Matrix


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batch indices of a launch.

    They run over the result's matrices in order. The matrices that are summed into one result have consecutive indices.

    Attributes:
        joint: The batch shape that all the operands broadcast to.
        result: The result's batch shape, which has size 1 along the summed axes.
    """

    joint: Shape
    result: Shape

    def __post_init__(self) -> None:
        checks.count("the number of matrices", math.prod(self.joint))

    @classmethod
    def of(cls, *operands: Operand) -> "Batches":
        """The batches of some operands, the last of which is the result."""
        return cls(joint_batch(*operands), operands[-1].data_batch)

    @property
    def matrices(self) -> int:
        """The number of matrices in the result."""
        return math.prod(self.result)

    @property
    def summed(self) -> int:
        """The number of batch indices that are summed into each matrix of the result."""
        return math.prod(self.joint) // self.matrices

    def map_to(self, batch: Shape, without: int | None = None) -> BatchMap:
        """Maps a batch index to a matrix of an array with the batch shape `batch`.

        Along the axis `without`, the map always gives the first matrix.
        """
        batch = (1,) * (len(self.joint) - len(batch)) + batch
        order = sorted(range(len(batch)), key=lambda axis: self.result[axis] != self.joint[axis])
        return tuple(
            (math.prod(self.joint[later] for later in order[position + 1 :]), batch[axis], math.prod(batch[axis + 1 :]))
            for position, axis in enumerate(order)
            if batch[axis] > 1 and axis != without
        )

    def schedule(self, source: Shape) -> BatchSchedule:
        """Orders the result's matrices so that those which read the same source matrix are worked on together.

        They differ only along the axes where the batch shape `source` has size 1.
        """
        groups = tuple(1 if source_size == 1 else size for size, source_size in zip(self.result, source, strict=True))
        grouped = Batches(self.result, groups)
        return BatchSchedule(grouped.map_to(self.result), grouped.summed, self.summed)

    def overflow(self, *layouts: Layout | None) -> jax.Array | None:
        """The overflow flag of each matrix of the result, or None if none of the layouts can overflow."""
        flags = padding.overflow(self.result, *layouts)
        return None if flags is None else jnp.broadcast_to(flags, self.result)

    def describe(self, x: Operand, tile: Pair | None = None) -> Matrix:
        """What a kernel knows about `x` at compile time.

        Args:
            x: An operand.
            tile: The shape of the tiles in which the kernel covers `x`, which decides whether the last ones are
                partial. By default, the block shape.
        """
        tile = tile or x.block
        matrix = Matrix(
            *x.shape,
            transposed=x.transposed,
            data_map=self.map_to(x.data_batch),
            wide=x.data is not None and math.prod(x.data.shape) > checks.MAX_EXTENT,
            partial_rows=x.shape[0] % tile[0] != 0,
            partial_columns=x.shape[1] % tile[1] != 0,
        )
        if x.layout is None:
            return matrix
        return dataclasses.replace(
            matrix,
            sparse=True,
            table_map=self.map_to(x.layout_batch),
            capacity=x.layout.capacity,
            block_rows=x.block[0],
            block_columns=x.block[1],
        )


def input_precision(dtype: Any, precision: Precision) -> str:
    """The `input_precision` of `tl.dot`."""
    return "tf32" if dtype == jnp.float32 and precision != Precision.HIGHEST else "ieee"


def is_aligned(x: Operand) -> bool:
    """Whether each row in memory starts at a multiple of 16 bytes, as TMA and wide loads need."""
    return x.data.shape[-1] * x.data.dtype.itemsize % 16 == 0
