"""Turns operands into kernel arguments."""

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
    """How a launch numbers its matrices: those of the result in order, each with the ones summed into it."""

    joint: Shape
    result: Shape

    def __post_init__(self) -> None:
        checks.count("the number of matrices", math.prod(self.joint))

    @classmethod
    def of(cls, *operands: Operand) -> "Batches":
        """For operands of which the last is the result."""
        return cls(joint_batch(*operands), operands[-1].data_batch)

    @property
    def matrices(self) -> int:
        return math.prod(self.result)

    @property
    def summed(self) -> int:
        return math.prod(self.joint) // self.matrices

    def map_to(self, batch: Shape, without: int | None = None) -> BatchMap:
        """From a batch number to a matrix of an array with that batch shape: the first along the axis `without`."""
        batch = (1,) * (len(self.joint) - len(batch)) + batch
        order = sorted(range(len(batch)), key=lambda axis: self.result[axis] != self.joint[axis])
        return tuple(
            (math.prod(self.joint[later] for later in order[place + 1 :]), batch[axis], math.prod(batch[axis + 1 :]))
            for place, axis in enumerate(order)
            if batch[axis] > 1 and axis != without
        )

    def schedule(self, source: Shape) -> BatchSchedule:
        """Puts together the results that differ only along axes where the batch shape `source` has size 1."""
        groups = tuple(1 if theirs == 1 else size for size, theirs in zip(self.result, source, strict=True))
        turns = Batches(self.result, groups)
        return BatchSchedule(turns.map_to(self.result), turns.summed, self.summed)

    def overflow(self, *layouts: Layout | None) -> jax.Array | None:
        """A flag for each matrix of the result, if a layout can overflow."""
        flags = padding.overflow(self.result, *layouts)
        return None if flags is None else jnp.broadcast_to(flags, self.result)

    def describe(self, x: Operand, reach: Pair | None = None) -> Matrix:
        """The compile-time facts about `x`.

        Args:
            x: An operand.
            reach: The steps in which the kernel covers its rows and columns. By default, its blocks.
        """
        reach = reach or x.block
        matrix = Matrix(
            *x.shape,
            transposed=x.transposed,
            data_map=self.map_to(x.data_batch),
            wide=x.data is not None and math.prod(x.data.shape) > checks.MAX_EXTENT,
            partial_rows=x.shape[0] % reach[0] != 0,
            partial_columns=x.shape[1] % reach[1] != 0,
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
