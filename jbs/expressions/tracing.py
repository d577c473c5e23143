"""Traces a function of scalars to a jaxpr, and translates that into a `Function`.

An equation that does not depend on the arguments, such as `jnp.exp(table)`, runs at once in JAX, and so may be anything. The others
become nodes. A small array becomes one node for each entry.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jbs.base import checks
from jbs.expressions import indexing
from jbs.expressions.builder import Builder
from jbs.expressions.indexing import Nodes, View, each, nodes_of
from jbs.expressions.program import ARITHMETIC, COMPARISONS, ELEMENTARY, Function, Node, widened

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}
_IDENTITIES = ("copy", "name", "pvary", "reshard", "sharding_constraint", "mesh_cast", "device_put")
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_RENAMED = {"add_any": "add"}
_ON_BOOLEANS = {"max": "or", "min": "and"}
# The operation that each reduction repeats.
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul"} | {f"reduce_{op}": op for op in ("max", "min", "and", "or")}


def trace(name: str, fn: Callable[..., Any], dtypes: Sequence[Any], *, is_differentiated: bool = False) -> Function:
    """Traces `fn` on scalars of those dtypes. It may close over arrays, and returns scalars.

    Args:
        name: What errors call the function.
        fn: The function.
        dtypes: Those of its arguments.
        is_differentiated: Whether to keep custom derivatives, such as that of `jax.nn.relu`.
    """
    try:
        closed = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} passes one of its arguments to NumPy: use jax.numpy, and jnp.asarray on each array that it indexes"
        ) from error
    builder = Builder()
    arguments = [builder.add(Node("argument", np.dtype(x).name, value=n)) for n, x in enumerate(dtypes)]
    try:
        with checks.keeping_concrete(closed.consts):
            outputs = _Translator(builder, is_differentiated).call(closed, [Nodes(np.array(x)) for x in arguments])
            return builder.finish(*(int(nodes_of(builder, output)) for output in outputs))
    except (NotImplementedError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def scalar(name: str, result: Any) -> jax.Array:
    """Checks what a user's function returned."""
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return a scalar, got {type(result).__name__}")
    if np.shape(result):
        raise ValueError(f"{name} must return a scalar, got shape {np.shape(result)}")
    return jnp.asarray(result)


class _Translator:
    """A value is a NumPy literal, a JAX array or, if it depends on the arguments, `Nodes` or a `View`."""

    def __init__(self, builder: Builder, is_differentiated: bool) -> None:
        self.builder, self.is_differentiated = builder, is_differentiated

    def call(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), [*map(jnp.asarray, getattr(closed, "consts", ()))]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*consts, *inputs], strict=True))

        def value_of(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values[atom]
            return jnp.asarray(atom.val, atom.aval.dtype) if atom.aval.shape else np.asarray(atom.val, atom.aval.dtype)

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, [*map(value_of, eqn.invars)]), strict=True))
        return [*map(value_of, jaxpr.outvars)]

    def _equation(self, eqn: Any, inputs: list[Any]) -> Sequence[Any]:
        op = eqn.primitive.name
        if op in _IDENTITIES:
            return inputs
        if not any(isinstance(x, Nodes | View) for x in inputs):
            results = _run(eqn, *inputs)
            is_literal = all(isinstance(x, np.ndarray) for x in inputs) and not checks.is_traced(results)
            return [np.asarray(x) if is_literal and not x.shape else x for x in results]
        for atom in (*eqn.invars, *eqn.outvars):
            if str(atom.aval.dtype) not in _DTYPES:
                raise NotImplementedError(f"the function uses `{op}` on {atom.aval.dtype}, which jbs cannot compile")
        if op in _CALLS:
            return self._inlined(eqn, inputs)
        if op == "split":
            parts = np.split(self._nodes(inputs[0]), np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])
            return [*map(Nodes, parts)]
        if op == "unstack":
            return [Nodes(np.asarray(x)) for x in np.moveaxis(self._nodes(inputs[0]), eqn.params["axis"], 0)]
        if op == "dynamic_slice":
            starts = [int(self._nodes(x)) for x in inputs[1:]]
            return [indexing.dynamic_slice(self.builder, inputs[0], starts, eqn.params["slice_sizes"])]
        if op == "gather":
            return [indexing.gather(self.builder, eqn, inputs[0], self._nodes(inputs[1]))]
        if isinstance(inputs[0], View) and (view := self._still_a_view(eqn, inputs[0])):
            return [view]
        if op not in (*_ON_ARRAYS, *_REDUCTIONS, *_ELEMENTWISE):
            raise NotImplementedError(f"the function uses `{op}`, which jbs cannot compile")
        return [Nodes(np.asarray(self._computed(eqn, [*map(self._nodes, inputs)])))]

    def _nodes(self, value: Any) -> np.ndarray:
        return nodes_of(self.builder, value)

    def _still_a_view(self, eqn: Any, view: View) -> View | None:
        op, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
        if op == "slice" and set(eqn.params["strides"] or ()) <= {1}:
            starts = [self.builder.constant(start, "int32") for start in eqn.params["start_indices"]]
            return view.sliced(self.builder, starts, shape)
        keeps_order = op == "squeeze" or (op == "reshape" and eqn.params["dimensions"] is None)
        return view.reshaped(shape) if keeps_order else None

    def _computed(self, eqn: Any, inputs: list[np.ndarray]) -> np.ndarray:
        op, builder = eqn.primitive.name, self.builder
        if op == "dot_general":
            return self._dot(eqn, *inputs)
        if op in _ON_ARRAYS:
            indexing.check_size(eqn.outvars[0].aval.shape)
            return _ON_ARRAYS[op](eqn.params, eqn.outvars[0].aval.shape, *inputs)
        if op in _REDUCTIONS:
            return self._reduced(_REDUCTIONS[op], inputs[0], eqn.params["axes"])
        if op == "select_n":
            return indexing.chosen(builder, inputs[0], inputs[1:])
        return each(functools.partial(self._elementwise, _RENAMED.get(op, op), eqn), *inputs)

    def _elementwise(self, op: str, eqn: Any, *args: int) -> int:
        builder, x = self.builder, args[0]
        if op == "convert_element_type":
            return builder.convert(x, eqn.params["new_dtype"])
        if op in ("square", "integer_pow"):
            return self._power(x, eqn.params.get("y", 2))
        if op == "bitcast_convert_type":
            source, result = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
            if not source.itemsize == result.itemsize >= 4:
                raise NotImplementedError(
                    f"the function uses `{op}` from {source} to {result}, which jbs cannot compile"
                )
            return builder.add(Node("bitcast", result.name, (x,)))
        if op == "polynomial":
            return functools.reduce(
                lambda total, term: builder.apply("add", builder.apply("mul", total, x), term), args[:0:-1]
            )
        if op == "clamp":
            return builder.apply("min", builder.apply("max", args[1], x), args[2])
        if op == "one_minus_square":
            return builder.apply("sub", builder.like(1, x), builder.apply("mul", x, x))
        if op in ("pow", "mul"):  # Their arguments may have different dtypes.
            args = tuple(builder.convert(arg, widened(eqn.outvars[0].aval.dtype)) for arg in args)
        return self._apply(op, *args, value=int(eqn.params["rounding_method"]) if op == "round" else None)

    def _apply(self, op: str, *args: int, value: Any = None) -> int:
        if self.builder.nodes[args[0]].dtype == "bool":
            op = _ON_BOOLEANS.get(op, op)
            args = tuple(self.builder.convert(arg, "int32") for arg in args) if op in COMPARISONS else args
        return self.builder.apply(op, *args, value=value)

    def _power(self, base: int, exponent: int) -> int:
        builder = self.builder
        if exponent <= 0:
            return (
                builder.apply("div", builder.like(1, base), self._power(base, -exponent))
                if exponent
                else builder.like(1, base)
            )
        if exponent == 1:
            return base
        square = self._power(builder.apply("mul", base, base), exponent // 2)
        return builder.apply("mul", square, base) if exponent % 2 else square

    def _reduced(self, op: str, nodes: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        kept = [size for axis, size in enumerate(nodes.shape) if axis not in axes]
        parts = np.moveaxis(nodes, axes, range(len(axes))).reshape(-1, *kept)
        return functools.reduce(lambda a, b: each(functools.partial(self._apply, op), a, b), parts)

    def _dot(self, eqn: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        builder, result = self.builder, eqn.outvars[0].aval

        def matrices(x: np.ndarray, contracted: Sequence[int], batch: Sequence[int]) -> np.ndarray:
            sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (contracted, batch))
            x = each(lambda node: builder.convert(node, widened(result.dtype)), x)
            return np.moveaxis(x, (*contracted, *batch), range(len(contracted) + len(batch))).reshape(*sizes, -1)

        a, b = map(matrices, (a, b), *eqn.params["dimension_numbers"])
        products = each(functools.partial(builder.apply, "mul"), a[..., :, None], b[..., None, :])
        return self._reduced("add", products, (0,)).reshape(result.shape)

    def _inlined(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        inner = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
        if (shortcut := self._by_power_of_2(inner, inputs)) is not None:
            return [shortcut]
        if not (self.is_differentiated and eqn.primitive.name.startswith("custom_")):
            return self.call(inner, inputs)
        return self._with_custom_derivatives(eqn, inputs, _Translator(self.builder, False).call(inner, inputs))

    def _by_power_of_2(self, inner: Any, inputs: list[Any]) -> Nodes | None:
        """`//` and `%` of an integer by a power of two take one instruction, where JAX's general forms take ten."""
        source = getattr(inner, "jaxpr", inner).debug_info.func_src_info or ""
        op = {"floor_divide": "shift_right_arithmetic", "remainder": "and"}.get(source.split(" ")[0])
        if op is None or "/jax/_src/numpy/" not in source or not isinstance(inputs[1], np.ndarray):
            return None
        nodes, divisor = self._nodes(inputs[0]), inputs[1]
        dtypes = {self.builder.nodes[node].dtype for node in nodes.flat}
        if dtypes != {"int32"} or inner.out_avals[0].dtype != np.int32 or divisor <= 0 or divisor & (divisor - 1):
            return None
        operand = self.builder.constant(divisor - 1 if op == "and" else int(divisor).bit_length() - 1, "int32")
        return Nodes(each(lambda node: self.builder.apply(op, node, operand), nodes))

    def _with_custom_derivatives(self, eqn: Any, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        """Wraps each floating output in a `custom` node, whose derivatives JAX finds from the function's own rule."""
        builder, types = self.builder, [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
        varied = [n for n, x in enumerate(inputs) if not isinstance(x, np.ndarray) and _is_float(types[n])]
        varied = [n for n in varied if n >= eqn.params.get("num_consts", 0)]

        def frozen(node: int) -> int:
            return builder.apply("stop_gradient", int(node))

        def wrapped(number: int, output: Any) -> Any:
            if not varied or not _is_float(eqn.outvars[number].aval):
                return output
            nodes = self._nodes(output).copy()
            for place in np.ndindex(nodes.shape):
                gradient = jax.grad(lambda *args, at=place: _run(eqn, *args)[number][at], varied)
                slopes = _Translator(builder, False).call(jax.make_jaxpr(gradient)(*types), inputs)
                pairs = [
                    node
                    for n, slope in zip(varied, slopes, strict=True)
                    for x, dx in zip(self._nodes(inputs[n]).flat, self._nodes(slope).flat, strict=True)
                    for node in (int(x), frozen(dx))
                ]
                nodes[place] = builder.apply("custom", frozen(nodes[place]), *pairs)
            return Nodes(nodes)

        return [wrapped(*pair) for pair in enumerate(outputs)]


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _run(eqn: Any, *inputs: Any) -> list[Any]:
    """Runs one equation in JAX."""
    variables = [jax.extend.core.Var(atom.aval) for atom in eqn.invars]
    info = jax.api_util.debug_info("jbs", lambda *_: None, (), {}).with_unknown_names()
    jaxpr = jax.extend.core.Jaxpr((), variables, eqn.outvars, [eqn.replace(invars=variables)], eqn.effects, info)
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)


def _broadcast(params: Any, shape: Any, x: np.ndarray) -> np.ndarray:
    added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(params: Any, shape: Any, x: np.ndarray) -> np.ndarray:
    return x[*map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim)]


# The operations that only move entries, given their parameters, the shape of their result, and their operands.
_ON_ARRAYS: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda params, shape, x: x.reshape(shape),
    "reshape": lambda params, shape, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape),
    "transpose": lambda params, shape, x: x.transpose(params["permutation"]),
    "rev": lambda params, shape, x: np.flip(x, params["dimensions"]),
    "concatenate": lambda params, shape, *xs: np.concatenate(xs, params["dimension"]),
    "stack": lambda params, shape, *xs: np.stack(xs, params["axis"]),
}
_ELEMENTWISE = {*ARITHMETIC, *ELEMENTARY, *_RENAMED} - {"convert", "bitcast", "custom"} | {
    *("convert_element_type", "square", "integer_pow", "clamp", "one_minus_square", "dot_general"),
    *("bitcast_convert_type", "polynomial"),
}
