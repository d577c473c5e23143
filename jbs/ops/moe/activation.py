"""An expert's activation, times its router weight, as a `Program` that the first GEMM can run in its epilogue."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jbs.expressions.program import Program, evaluate
from jbs.expressions.tracing import trace
from jbs.launch.emitter import source_of
from jbs.ops.ragged_dot.problem import Arrays

_ROWS = 7919  # a size by which the axis of rows is recognised while tracing


def program_of(activation: Callable[..., Any], arguments: int) -> Program | None:
    """The program of the products and the weight, or None if the activation cannot be fused."""

    def weighted(*values: jax.Array) -> jax.Array:
        return jnp.asarray(activation(*values[:-1])).astype(jnp.float32) * values[-1]

    types = [jnp.float32] * (arguments + 1)
    try:
        closed = jax.make_jaxpr(weighted)(*(jax.ShapeDtypeStruct((), x) for x in types))
        if closed.out_avals[0].shape or _has_custom_derivative(closed.jaxpr):
            return None
        function = trace("activation", weighted, types, is_differentiated=True)
    except (NotImplementedError, TypeError, ValueError, IndexError):
        return None  # It may still work on arrays, and otherwise raises its error there.
    return None if function.arrays else function.program


def _traced_on_rows(activation: Callable[..., Any], arguments: int) -> Any:
    """Its closed jaxpr, or None if it takes only scalars, or only its layer's width."""
    try:
        return jax.make_jaxpr(activation)(*[jax.ShapeDtypeStruct((_ROWS, 1), jnp.float32)] * arguments)
    except (NotImplementedError, TypeError, ValueError, IndexError):
        return None


def refuse_reductions(activation: Callable[..., Any], arguments: int) -> None:
    """A reduction over all axes would change nothing on scalars, and on arrays would mix the tokens."""
    if (closed := _traced_on_rows(activation, arguments)) and (name := _reduction_of_rows(closed.jaxpr)):
        raise ValueError(f"activation must be elementwise, but its `{name}` combines the values of different tokens")


def refuse_closure_on_explicit_axes(activation: Callable[..., Any], arguments: int) -> None:
    """The experts run on Auto or Manual axes, where JAX cannot use a captured array that is on Explicit ones."""
    closed = _traced_on_rows(activation, arguments)
    if closed and any(isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes for x in closed.consts):
        raise TypeError(
            "on an Explicit mesh, activation cannot close over JAX arrays. Call moe inside jax.shard_map, with those "
            "arrays among its arguments, or use NumPy for constants"
        )


def _reduction_of_rows(jaxpr: Any) -> str | None:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name.startswith(("reduce_", "argm")) and "axes" in eqn.params:
            if any(eqn.invars[0].aval.shape[axis] == _ROWS for axis in eqn.params["axes"]):
                return eqn.primitive.name
        elif name := next(filter(None, map(_reduction_of_rows, jaxprs_in_params(eqn.params))), None):
            return name
    return None


def _has_custom_derivative(jaxpr: Any) -> bool:
    """A program keeps only the first derivative of a custom rule, at a cotangent of 1. For ReLU that says it all."""
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        if eqn.primitive.name.startswith(("custom_", "call_hi")):
            source = str(inner[0].debug_info.func_src_info) if inner else ""
            if not (source.startswith("relu") and "/jax/_src/nn/" in source):
                return True
        elif any(map(_has_custom_derivative, inner)):
            return True
    return False


@dataclasses.dataclass(frozen=True)
class Activation:
    """The epilogue. If it `saves`, the products are stored too, before its result."""

    program: Program
    saves: bool = False

    def of(self, *values: jax.Array) -> jax.Array:
        """The float32 result for the products and the `[..., 1]` weights."""
        with jax.numpy_rank_promotion("allow"):
            (result,) = evaluate(self.program, lambda node: values[node.value])
        return jnp.broadcast_to(result, jnp.broadcast_shapes(*(x.shape for x in values)))

    def __call__(self, tiles: Arrays, row_values: Arrays) -> tuple[Arrays, Arrays]:
        return [*(tiles if self.saves else ()), self.of(*tiles, *row_values)], []

    def for_kernels(self, dtype: Any) -> Any:
        from jbs_kernels.moe import activation

        return activation.Activation(source_of(self.program, {}, is_approximate=dtype.itemsize == 2), self.saves)
