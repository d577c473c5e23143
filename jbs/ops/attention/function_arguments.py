"""Turns a bound `Function`, such as the score function, into the arrays and the description that a kernel takes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair
from jbs.core.operand import Operand
from jbs.expressions import derivatives
from jbs.expressions.program import Function
from jbs.launch.describe import Batches
from jbs.launch.emitter import source_of
from jbs.sparse.layout import Layout
from jbs_kernels.attention import specs
from jbs_kernels.common.specs import Matrix


@dataclasses.dataclass(frozen=True)
class FunctionArguments:
    """For a kernel that covers scores of this `shape` in tiles. The last two fields are as in `Pass`."""

    batches: Batches
    shape: Pair
    tile: Pair = (1, 1)
    partial_tile: tuple[bool, bool] = (False, False)
    extra_rows: int = 0

    def of(self, function: Function | None, *, is_approximate: bool = False) -> tuple[tuple[Any, ...], Any]:
        """The arrays and the `specs.Function`, or none of either."""
        if function is None:
            return (), None
        kinds = function.kinds
        described = [self._array(*pair) for pair in zip(kinds, function.arrays, strict=True)]
        tables = [n for n, kind in enumerate(kinds) if kind == "table" and any(self.partial_tile)]
        source = source_of(
            function.program, {n: function.arrays[n].shape[-1] - 1 for n in tables}, is_approximate=is_approximate
        )
        return tuple(x for x, _ in described), specs.Function(source, tuple(spec for _, spec in described))

    def matrix(self, x: Operand) -> Matrix:
        """Describes a matrix, such as the bias, that is read in the same tiles as the scores."""
        rows, columns = self.partial_tile
        return dataclasses.replace(self.batches.describe(x, self.tile), partial_rows=rows, partial_columns=columns)

    def _array(self, kind: str, x: Any) -> tuple[Any, specs.FunctionArray]:
        if isinstance(x, Operand):
            if not x.pattern.capacity:
                x = Operand(jnp.zeros((*x.data_batch, 1, *x.block), x.data.dtype), with_a_slot(x.pattern))
            return (x.data, x.csr), specs.FunctionArray(kind, x.data_batch[-1] > 1, matrix=self.matrix(x))
        varies, batch_map = x.shape[-3] > 1, self.batches.map_to(x.shape[:-2])
        if kind == "entry":
            return x, specs.FunctionArray(kind, varies, batch_map, matrix=self.matrix(Operand(x)))
        rows, columns = self.extra_rows, -self.shape[1] % self.tile[1]
        edges = {"row": (0, rows), "column": (0, columns), "distance": (columns, rows)}.get(kind, (0, 0))
        flat = jnp.pad(jax.lax.collapse(x, -2), [(0, 0)] * (x.ndim - 2) + [edges])
        return flat, specs.FunctionArray(kind, varies, batch_map, flat.shape[-1], origin=self.shape[1] + columns - 1)


def with_derivative(score: Function) -> tuple[Function, float]:
    """The score function with its derivative with respect to `q . k`, and the constant factor of that."""
    program, factor = derivatives.of_product(score.program)
    return Function(program, score.arrays), factor


def with_a_slot(layout: Layout) -> Layout:
    """The layout with a capacity of at least 1, since a kernel cannot be given an empty array."""
    return layout if layout.capacity else layout.with_capacity(1)
