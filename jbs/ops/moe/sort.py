"""Sorts assignments by expert. XLA's general sort, its inverse and the experts' bounds would take ten launches."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import sharding
from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.operation import DiscreteOperation
from jbs.launch import toolchain
from jbs.launch.config import LaunchConfig, power_of_2

_MAX_BLOCK = 4096
_MAX_BINS = 1024
# Each program reads the histograms of all its list's blocks, which limits their number and their total size.
_MAX_BLOCKS = 512
_MAX_COUNTS = 2**16


@dataclasses.dataclass(frozen=True)
class SortConfig(LaunchConfig):
    block: int
    blocks: int  # a power of two that covers their number in one list
    bins: int


def is_expert(numbers: jax.Array, count: int) -> jax.Array:
    """Which numbers name one of `count` experts. Any other, such as -1, is an assignment to no expert."""
    return (numbers >= 0) & (numbers < count)


def _config(length: int, experts: int) -> SortConfig | None:
    """Long lists get about a block for each SM. None means that XLA must sort."""
    bins = power_of_2(experts + 1, 32, 2**31)
    block = power_of_2(length, 32, power_of_2(length / min(128, _MAX_COUNTS / bins), 1024, _MAX_BLOCK))
    blocks = power_of_2(length / block, 1, 2**31)
    fits = bins <= _MAX_BINS and blocks <= _MAX_BLOCKS and blocks * bins <= _MAX_COUNTS
    return SortConfig(block, blocks, bins, num_warps=power_of_2(block / 128, 1, 16)) if fits else None


@dataclasses.dataclass(frozen=True)
class SortByExpert(DiscreteOperation):
    """Gives each expert's first row, each row's assignment, and each assignment's row. The sort is stable.

    The assignments to no expert come last, and the last bound is their first row.
    """

    experts: int

    def result(self, *operands: Operand) -> Any:
        indices = jax.ShapeDtypeStruct(operands[0].data.shape, jnp.int32)
        return jax.ShapeDtypeStruct((*operands[0].data_batch, self.experts + 1), jnp.int32), indices, indices

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        experts, lists = operands[0].data, math.prod(operands[0].data_batch)
        if backend == "xla" or (config := _config(experts.shape[-1], self.experts)) is None:
            return self._in_xla(experts)
        toolchain.load()
        from jbs.launch.kernel import launch
        from jbs_kernels.moe.sort import count_experts_kernel, sort_experts_kernel

        programs = lists * -(-experts.shape[-1] // config.block)
        options = {"programs": programs, "config": config, "LENGTH": experts.shape[-1], "EXPERTS": self.experts}
        histograms = jax.ShapeDtypeStruct((programs, config.bins), jnp.int32)
        counts = launch(count_experts_kernel, experts, out=histograms, **options) if config.blocks > 1 else None
        return launch(sort_experts_kernel, experts, counts, out=self.result(*operands), **options)

    def _in_xla(self, experts: jax.Array) -> Any:
        # A radix sort makes one pass for each byte of the keys.
        keys = jnp.where(is_expert(experts, self.experts), experts, self.experts)
        keys = keys.astype(np.min_scalar_type(self.experts))
        order = sharding.argsort(keys)
        numbers = jax.lax.broadcasted_iota(keys.dtype, (*keys.shape[:-1], self.experts + 1, 1), keys.ndim - 1)
        return (keys[..., None, :] < numbers).sum(-1, dtype=jnp.int32), order, sharding.argsort(order)
