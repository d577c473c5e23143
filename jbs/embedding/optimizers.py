"""Fused sparse optimisers for embedding tables, which update only the rows that a request used."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.core import backends
from jbs.core.operand import Operand, Vectors
from jbs.core.operation import apply
from jbs.embedding.gradient import LookupGrad, SparseGrad, checked_scalar, require_catalog, source_of
from jbs.embedding.request import Request
from jbs.embedding.tables import Tables, checked_trainable
from jbs.ops.embedding.updates import Step

type Rate = ArrayLike | Callable[[jax.Array], ArrayLike]


class OptimizerState(NamedTuple):
    """The state that an optimiser keeps between steps. `Optimizer.init` creates it.

    Attributes:
        steps: The number of steps taken, which a schedule reads. It also seeds the rounding of 16-bit tables.
        sums: For each table, Adagrad's float32 `[rows]` sums of mean squared gradients. It is empty for SGD.
    """

    steps: jax.Array
    sums: tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """A sparse optimiser, as `sgd` and `rowwise_adagrad` return.

    To update the tables in place under `jit`, donate both the tables and the state.
    """

    lr: Rate
    eps: ArrayLike | None  # None for SGD

    def init(self, tables: Tables) -> OptimizerState:
        """The state before the first step."""
        tables = checked_trainable(tables)
        sums = tuple(jnp.zeros(shape, jnp.float32) for shape in self._sum_shapes(tables))
        return OptimizerState(jnp.zeros(tables.batch_shape, jnp.int32), sums)

    def apply(self, tables: Tables, state: OptimizerState, sparse_grad: SparseGrad) -> tuple[Tables, OptimizerState]:
        """Takes one step with a sparse gradient, and returns the new tables and state.

        If the gradient has leading axes that the tables lack, such as those from `all_gather`, it is summed over them.
        """
        tables = checked_trainable(tables)
        require_catalog(sparse_grad, tables.catalog)
        checks.broadcast_batches(tables=tables.batch_shape, sparse_grad=sparse_grad.rows.shape[:-1])
        return self._step(tables, state, sparse_grad)

    def update(
        self, tables: Tables, state: OptimizerState, request: Request, cotangent: Any, *, mode: str = "sum"
    ) -> tuple[Tables, OptimizerState]:
        """Fuses `sparse_grad` and `apply` into one pass, which never stores the gradient."""
        tables = checked_trainable(tables)
        return self._step(tables, state, LookupGrad.checked(tables, request, cotangent, mode))

    def _sum_shapes(self, tables: Tables) -> list[checks.Shape]:
        return [] if self.eps is None else [x.shape[:-1] for x in tables.arrays]

    def _step(self, tables: Tables, state: Any, gradient: SparseGrad | LookupGrad) -> tuple[Tables, OptimizerState]:
        if not isinstance(state, OptimizerState):
            raise TypeError(f"state must be what the optimiser's init returns, got {type(state).__name__}")
        shapes = [jnp.shape(state.steps), *(x.shape for x in state.sums)]
        expected = [tables.batch_shape, *self._sum_shapes(tables)]
        if shapes != expected or any(x.dtype != jnp.float32 for x in state.sums):
            raise ValueError(
                f"state is not that of this optimiser and these tables: it must have float32 sums of shapes "
                f"{expected[1:]}, and steps of shape {expected[0]}, got {shapes[1:]} and {shapes[0]}"
            )

        def rates(steps: jax.Array) -> jax.Array:
            lr = checked_scalar("lr", self.lr(steps) if callable(self.lr) else self.lr)
            seed = (steps % 2**24).astype(jnp.float32)
            return jnp.stack([lr, checked_scalar("eps", 0 if self.eps is None else self.eps), seed])

        return _step(backends.choice(), tables, state, gradient, jnp.vectorize(rates, signature="()->(3)")(state.steps))


def sgd(lr: Rate) -> Optimizer:
    """Stochastic gradient descent: each row that was used moves by `-lr * g`, where `g` is its gradient.

    Args:
        lr: A number, which may be traced, or a function of the number of steps taken, such as an Optax schedule.

    Example:
        >>> tables, opt = jbs.embedding.Tables.from_arrays([jnp.zeros((3, 1))]), jbs.embedding.sgd(0.5)
        >>> request = jbs.embedding.Request(jnp.array([2, 2]), jnp.array([0, 2]))
        >>> tables, state = opt.update(tables, opt.init(tables), request, jnp.ones((1, 1)))
        >>> tables.to_arrays()[0].tolist()
        [[0.0], [0.0], [-1.0]]
    """
    return Optimizer(_checked_rate(lr), None)


def rowwise_adagrad(lr: Rate, eps: ArrayLike = 1e-8) -> Optimizer:
    """Adagrad with one sum for each row: `s += mean(g**2)`, and then the row moves by `-lr * g / (sqrt(s) + eps)`.

    Args:
        lr: A number, which may be traced, or a function of the number of steps taken, such as an Optax schedule.
        eps: A non-negative number that is added to the denominator.

    Example:
        >>> tables, opt = jbs.embedding.Tables.from_arrays([jnp.zeros((2, 2))]), jbs.embedding.rowwise_adagrad(0.5)
        >>> request = jbs.embedding.Request(jnp.array([1]), jnp.array([0, 1]))
        >>> tables, state = opt.update(tables, opt.init(tables), request, jnp.array([[4.0, -4.0]]))
        >>> tables.to_arrays()[0].tolist(), state.sums[0].tolist()
        ([[0.0, 0.0], [-0.5, 0.5]], [0.0, 16.0])
    """
    return Optimizer(_checked_rate(lr), _checked_number("eps", eps, least=0))


def _checked_rate(lr: Any) -> Rate:
    if lr is None or isinstance(lr, str | tuple | list):
        raise TypeError(f"lr must be a number or a function of the step, got {type(lr).__name__}")
    return lr if callable(lr) else _checked_number("lr", lr)


def _checked_number(name: str, value: Any, least: float = -math.inf) -> Any:
    checked_scalar(name, value)
    if isinstance(value, float | int | np.generic | np.ndarray) and not (
        math.isfinite(value) and float(value) >= least
    ):
        raise ValueError(f"{name} must be finite{' and not negative' if least == 0 else ''}, got {value}")
    return value


@functools.partial(jax.jit, static_argnums=0)
def _step(
    backend: backends.Choice, tables: Tables, state: OptimizerState, gradient: SparseGrad | LookupGrad, rates: jax.Array
) -> tuple[Tables, OptimizerState]:
    source, given = source_of(gradient, tables.batch_shape)
    results = apply(
        Step(backend, source), *given, Vectors(rates), *map(Operand, tables.arrays), *map(Vectors, state.sums)
    )
    arrays = tuple(x.reshape(old.shape) for x, old in zip(results, (*tables.arrays, *state.sums), strict=True))
    steps = jnp.minimum(state.steps, 2**31 - 2) + 1
    count = len(tables.arrays)
    return Tables(arrays[:count], tables.feature_to_table), OptimizerState(steps, arrays[count:])
