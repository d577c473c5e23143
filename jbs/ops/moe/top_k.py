"""The indices of a router's greatest scores. XLA sorts each whole row to find them, and gathers a sharded input."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jbs.base import sharding
from jbs.core import backends
from jbs.core.backends import Backend
from jbs.core.linear import Arrays, LinearMap
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import DiscreteOperation, apply
from jbs.launch import toolchain
from jbs.launch.config import LaunchConfig, power_of_2

_MAX_COLUMNS = 4096  # A row must fit in one warp's registers.


def top_k(scores: jax.Array, k: int) -> jax.Array:
    """What `jax.lax.top_k(scores, k)[1]` gives for float32 scores. NaN ranks as infinity, so it is not hidden."""
    return apply(TopK(backends.choice(), k), Vectors(jax.lax.stop_gradient(scores)))


@sharding.batched(1, 1)
def take_chosen(scores: jax.Array, indices: jax.Array) -> jax.Array:
    """The scores at the indices that `top_k` gave."""
    indices, scores = sharding.varying_alike(indices, scores)
    return _Chosen(scores.shape[-1])((indices,), (scores,))[0]


@dataclasses.dataclass(frozen=True)
class _Chosen(LinearMap):
    """A gather whose transpose is a short sum for each score. JAX's own would be a scatter-add."""

    columns: int

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        return [jnp.take_along_axis(inputs[0], constants[0], -1, mode="promise_in_bounds")]

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Arrays:
        return [jnp.where(jax.nn.one_hot(constants[0], self.columns, dtype=bool), cotangents[0][..., None], 0).sum(-2)]


@dataclasses.dataclass(frozen=True)
class TopKConfig(LaunchConfig):
    block_m: int
    block_n: int


@dataclasses.dataclass(frozen=True)
class TopK(DiscreteOperation):
    k: int

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*operands[0].data_batch, self.k), jnp.int32)

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        scores, rows = operands[0].data, math.prod(operands[0].data_batch)
        if backend == "xla" or scores.shape[-1] > _MAX_COLUMNS:
            return jax.lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), self.k)[1]
        toolchain.load()
        from jbs.launch.kernel import launch
        from jbs_kernels.moe.top_k import router_top_k_kernel

        config = TopKConfig(4, power_of_2(scores.shape[-1], 1, _MAX_COLUMNS))
        sizes = {"ROWS": rows, "COLUMNS": scores.shape[-1], "K": self.k}
        programs = -(-rows // config.block_m)
        return launch(
            router_top_k_kernel, scores, out=self.result(*operands), programs=programs, config=config, **sizes
        )
