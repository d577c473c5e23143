"""Turns a problem into the `Inputs` and `Call` that the kernels of selected attention share with attention's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.attention.config import AttentionConfig
from jbs.ops.attention.kernel_arguments import Pass
from jbs.ops.attention.problem import Cotangent, Statistics
from jbs.ops.attention.selected.problem import GroupProblem
from jbs_kernels.attention import specs
from jbs_kernels.attention.selected.rows import selected_statistics_kernel


@dataclasses.dataclass(frozen=True)
class SelectedPass(Pass):
    """A pass whose rows and keys are gathered. The token after the last stands for a row or key that is absent."""

    problem: GroupProblem

    @classmethod
    def of(
        cls,
        problem: GroupProblem,
        batch: Shape,
        config: AttentionConfig,
        cotangent: Cotangent | None = None,
        *,
        for_hopper: bool = False,
    ) -> "SelectedPass":
        return cls(problem, Batches(batch, batch), config, cotangent=cotangent, for_hopper=for_hopper)

    @property
    def partial_tile(self) -> tuple[bool, bool]:
        return True, True

    @property
    def extra_rows(self) -> int:
        return 1

    def arguments(self, *, uses_plan: bool = False) -> tuple[tuple[Any, ...], specs.Call]:
        """The kernels take the statistics in another form, and the operation marks overflow."""
        raw_inputs, call = super().arguments(uses_plan=False)
        scale = self.problem.traced_scale
        inputs = specs.Inputs(*raw_inputs)._replace(statistics=(), overflow=(), score=() if scale is None else (scale,))
        return tuple(inputs), dataclasses.replace(call, statistics=(), folds_scale=False, may_overflow=False)

    def packed_statistics(self, stats: Statistics, call: specs.Call) -> jax.Array:
        """The statistics as the kernels take them.

        XLA is not given this transpose. It would fuse it with the code that makes the statistics, and in JAX 0.11.2
        that fusion can overwrite the log-sum-exp while it still reads it.
        """
        arrays, rows, config = tuple(stats)[:3], call.num_batch_heads * call.q.length, AttentionConfig(512, 1)
        out, maps = jax.ShapeDtypeStruct((rows, 3), jnp.float32), tuple(map(self._map, arrays))
        programs = -(-rows // config.block_m)
        packed: jax.Array = launch(
            selected_statistics_kernel, arrays, out=out, programs=programs, config=config, MAPS=maps, CALL=call
        )
        return packed

    def _keys_and_values(self) -> list[tuple[Any, specs.TokenArray]]:
        if self.problem.v is not None:
            return super()._keys_and_values()
        (k, spec), width = self._tokens(self.problem.k, 1), self.problem.head_dim_v
        return [(k, spec), ((), dataclasses.replace(spec, head_dim=width, widths=self._widths(width)))]
