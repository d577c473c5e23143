"""A primitive for a linear map that has a hand-written transpose, and can be differentiated in both modes.

`jax.custom_vjp` would rule out forward mode, and `jax.custom_derivatives.linear_call` cannot be batched.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

type Arrays = Sequence[jax.Array]


class LinearMap(abc.ABC):
    """A function that is linear in its `inputs`, and may depend on its `constants` in any way. It must be hashable."""

    @abc.abstractmethod
    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def transpose(self, constants: Arrays, cotangents: Arrays) -> Sequence[jax.Array | None]:
        """The cotangent of each input. None stands for zeros."""

    def __call__(self, constants: Arrays, inputs: Arrays, types: Sequence[Any] | None = None) -> Arrays:
        """Applies the map. If the results' `types` are given, `apply` is traced only where its values are needed."""
        types = jax.make_jaxpr(self.apply)(constants, inputs).out_avals if types is None else types
        return _primitive.bind(*constants, *inputs, fn=self, count=len(constants), types=tuple(types))


def jvp_of_active(fn: Callable[[list[Any]], Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Acts as `jax.jvp` on a function of a list, but leaves the values that have no tangent undifferentiated."""
    active = active_tangents(tangents)

    def of_active(values: dict[int, Any]) -> Any:
        return fn([values.get(index, primal) for index, primal in enumerate(primals)])

    return jax.jvp(of_active, ({index: primals[index] for index in active},), (active,))


def active_tangents(tangents: Sequence[Any]) -> dict[int, jax.Array]:
    """The tangents that may be other than zero, by their positions."""
    zeros = ad.Zero, jax.custom_derivatives.SymbolicZero
    return {n: x for n, x in enumerate(tangents) if not isinstance(x, zeros) and x.dtype != jax.dtypes.float0}


@dataclasses.dataclass(frozen=True)
class _Batched(LinearMap):
    """`vmap` of a map. The results have the mapped axis first."""

    fn: LinearMap
    constant_axes: tuple[int | None, ...]
    input_axes: tuple[int | None, ...]
    axis_name: Any  # for the map's collectives

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        return jax.vmap(self.fn.apply, (self.constant_axes, self.input_axes), axis_name=self.axis_name)(
            tuple(constants), tuple(inputs)
        )

    def transpose(self, constants: Arrays, cotangents: Arrays) -> Sequence[jax.Array | None]:
        each = jax.vmap(self.fn.transpose, (self.constant_axes, 0), axis_name=self.axis_name)(
            tuple(constants), cotangents
        )
        return [
            None if x is None else x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis)
            for x, axis in zip(each, self.input_axes, strict=True)
        ]


def _apply(*values: jax.Array, fn: LinearMap, count: int, types: Any) -> Arrays:
    return fn.apply(values[:count], values[count:])


def _batch(mapped: Any, values: Arrays, axes: Sequence[int | None], *, fn: LinearMap, count: int, types: Any) -> Any:
    if all(axis is None for axis in axes):
        return fn(values[:count], values[count:], types), [None] * len(types)
    batched = _Batched(fn, tuple(axes[:count]), tuple(axes[count:]), mapped.name)
    return batched(values[:count], values[count:]), [0] * len(types)


def _jvp(values: Arrays, tangents: Sequence[Any], *, fn: LinearMap, count: int, types: Any) -> Any:
    if active_tangents(tangents[:count]):
        return jvp_of_active(lambda x: list(fn.apply(x[:count], x[count:])), values, tangents)
    input_tangents = [ad.instantiate_zeros(x) for x in tangents[count:]]
    return fn(values[:count], values[count:], types), fn(values[:count], input_tangents, types)


def _transpose(cotangents: Sequence[Any], *values: Any, fn: LinearMap, count: int, types: Any) -> list[Any]:
    results = fn.transpose(values[:count], [ad.instantiate_zeros(x) for x in cotangents])
    pairs = zip(values[count:], results, strict=True)
    return [None] * count + [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


_primitive = Primitive("jbs_linear")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=True))
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
