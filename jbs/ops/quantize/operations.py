"""The Operations for MX4 quantisation and dequantisation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.backends import Backend
from jbs.core.operand import Operand, joint_batch
from jbs.core.operation import DiscreteOperation
from jbs.ops.quantize.dispatch import implementation


def row_bytes(length: int, group_size: int) -> int:
    return -(-length // group_size) * (group_size // 2 + 1)


@dataclasses.dataclass(frozen=True)
class Quantize(DiscreteOperation):
    group_size: int
    rounding_bias: int

    def result(self, *operands: Operand) -> Any:
        row = row_bytes(operands[0].data.shape[-1], self.group_size)
        return jax.ShapeDtypeStruct((*joint_batch(*operands), row), jnp.uint8)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        batch = joint_batch(*operands)
        x, noise = jax.tree.map(lambda a: jnp.broadcast_to(a, (*batch, a.shape[-1])), [x.data for x in operands])
        return implementation(backend).quantize(x, noise, self.group_size, self.rounding_bias)


@dataclasses.dataclass(frozen=True)
class Dequantize(DiscreteOperation):
    group_size: int
    length: int
    dtype: np.dtype

    def result(self, *operands: Operand) -> Any:
        return jax.ShapeDtypeStruct((*operands[0].data_batch, self.length), self.dtype)

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        return implementation(backend).dequantize(operands[0].data, self.group_size, self.length, self.dtype)
