"""The two problems that the grouped GEMM's backends solve, with what they fuse before and after the product."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.core.operand import Operand, dense_result, joint_batch

type Arrays = Sequence[jax.Array]


class Epilogue(Protocol):
    """What becomes of the float32 products before they are stored."""

    def __call__(self, tiles: Arrays, row_values: Arrays) -> tuple[Arrays, Arrays]:
        """In plain JAX: takes whole rows and `[rows, 1]` values, and gives what to store and `[rows]` reductions."""

    def for_kernels(self, dtype: Any) -> Any:
        """The same as a `jbs_kernels.common.specs.Epilogue`, for operands of that dtype."""


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies each group of rows of `x` by its matrix of `w`. Group `g` is rows `bounds[g]` to `bounds[g + 1]`.

    A backend returns the stored arrays, and any reductions as `[reductions, parts of a row, rows]`.

    Attributes:
        xs, ws: Either one `x` with one or two `w`, whose products the epilogue gets side by side, or pairs whose
            products are summed. The members of each have one shape and orientation.
        rows: If given, `[..., M]`: grouped row `r` is row `rows[r]` of `x`. It has the batch shape of `bounds`.
        biases: Empty, or `[..., G, N]` for each product that the epilogue gets.
        row_values: `[..., M]` arrays for the epilogue.
        fills: Whether the rows in no group are written. They get 0 if there is neither a bias nor an epilogue.
        into: Arrays whose memory the first results may take, where the reductions come last. The kernels always take
            it, and leave the rows that they do not write as they are.
        adds: If given, a boolean that says whether to add to the one array of `into` instead. There is then no batch.
    """

    xs: Sequence[Operand]
    ws: Sequence[Operand]
    bounds: Operand
    precision: Precision
    dtype: Any
    rows: jax.Array | None = None
    biases: Arrays = ()
    epilogue: Epilogue | None = None
    row_values: Arrays = ()
    fills: bool = True
    into: Arrays = ()
    adds: jax.Array | None = None

    @property
    def x(self) -> Operand:
        return self.xs[0]

    @property
    def w(self) -> Operand:
        return self.ws[0]

    @property
    def groups(self) -> int:
        return self.w.data.shape[-3]

    @property
    def sides(self) -> int:
        return len(self.ws) // len(self.xs)

    @functools.cached_property
    def out(self) -> Operand:
        """Describes each stored array."""
        others = [x.shape[:-2] for x in self.biases] + [x.shape[:-1] for x in self.row_values]
        batch = jnp.broadcast_shapes(joint_batch(self.x, self.w, self.bounds), *others)
        rows = self.x.shape[0] if self.rows is None else self.rows.shape[-1]
        return dense_result(batch, (rows, self.w.shape[1]), self.dtype)

    @functools.cached_property
    def counts(self) -> tuple[int, int]:
        """The number of stored arrays, and that of reductions."""
        if self.epilogue is None:
            return self.sides, 0
        tiles = [jax.ShapeDtypeStruct((1, self.w.shape[1]), jnp.float32)] * self.sides
        values = [jax.ShapeDtypeStruct((1, 1), x.dtype) for x in self.row_values]
        stored, reductions = jax.eval_shape(self.epilogue.__call__, tiles, values)
        return len(stored), len(reductions)

    @property
    def whole_row_values(self) -> Arrays:
        return [jnp.broadcast_to(x, self.out.data.shape[:-1]) for x in self.row_values]


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """`x.T @ y` over the rows of each group, summed over the batch axes along which `out` has size 1.

    `out` is a `Stack`, and may be transposed. `rows`, `into` and `adds` are as in a `Product`.
    """

    x: Operand
    y: Operand
    bounds: Operand
    precision: Precision
    out: Operand
    rows: jax.Array | None = None
    into: Arrays = ()
    adds: jax.Array | None = None
