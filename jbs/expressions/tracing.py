"""Traces a function of scalars to a jaxpr, and translates that into a `Function`.

An equation that does not depend on the arguments, such as `jnp.exp(table)`, runs at once in JAX, and so may be
anything. The others become nodes. A small array becomes one node for each entry.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jbs.base import checks, staging
from jbs.expressions import indexing, primitives
from jbs.expressions.builder import MAX_NODES, Builder
from jbs.expressions.indexing import Nodes, View, each, nodes_of
from jbs.expressions.program import Function, Node

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}
_IDENTITIES = ("copy", "name", "pvary", "reshard", "sharding_constraint", "mesh_cast", "device_put")
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "call_hi_primitive")


def trace(name: str, fn: Callable[..., Any], dtypes: Sequence[Any], *, is_differentiated: bool = False) -> Function:
    """Traces `fn` on scalars of those dtypes. It may close over arrays, and returns scalars.

    Args:
        name: What errors call the function.
        fn: The function.
        dtypes: Those of its arguments.
        is_differentiated: Whether its gradient will be taken. Custom derivatives, such as that of `jax.nn.relu`, are
            then kept.
    """
    try:
        closed = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{name} passes one of its arguments to NumPy: use jax.numpy, and jnp.asarray on each array that it indexes"
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(f"{name} tests a traced value with `if`, `and` or `or`: use jnp.where, & and |") from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} uses a traced value as a Python number: use astype, and index JAX arrays, not lists"
        ) from error
    builder = Builder()
    arguments = [builder.add(Node("argument", np.dtype(x).name, value=n)) for n, x in enumerate(dtypes)]
    try:
        outputs = _Translator(builder, is_differentiated).call(closed, [Nodes(np.array(x)) for x in arguments])
        return builder.finish(*(int(nodes_of(builder, output)) for output in outputs))
    except (NotImplementedError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def bound_arguments(name: str, fn: Any, arguments: Sequence[str]) -> inspect.BoundArguments:
    """Checks that a user's function takes those arguments in order, and binds its parameters to their names."""
    expected = f"{name} must be a function of ({', '.join(arguments)})"
    if not callable(fn):
        raise TypeError(f"{expected}, got {type(fn).__name__}")
    try:
        return inspect.signature(fn).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{expected}: {error}") from None


def call_checked(name: str, fn: Any, **arguments: jax.Array) -> jax.Array:
    """Calls a user's function with the arguments in order, and checks that it returns a scalar."""
    bound_arguments(name, fn, list(arguments))
    result = fn(*arguments.values())
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return a scalar, got {type(result).__name__}")
    if np.shape(result):
        raise ValueError(f"{name} must return a scalar, got shape {np.shape(result)}")
    return jnp.asarray(result)


class _Translator:
    """A value is a NumPy literal, a JAX array or, if it depends on the arguments, `Nodes` or a `View`."""

    def __init__(self, builder: Builder, is_differentiated: bool, is_taken: int | None = None) -> None:
        """Inside a branch, `is_taken` is the node that says whether it is taken."""
        self.builder, self.is_differentiated, self.is_taken = builder, is_differentiated, is_taken

    def call(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), [*map(_on_device, getattr(closed, "consts", ()))]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*consts, *inputs], strict=True))

        def value_of(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values[atom]
            aval: Any = atom.aval
            return _on_device(atom.val) if aval.shape else np.asarray(atom.val, aval.dtype)

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, [*map(value_of, eqn.invars)]), strict=True))
        return [*map(value_of, jaxpr.outvars)]

    def _equation(self, eqn: Any, inputs: list[Any]) -> Sequence[Any]:
        op = eqn.primitive.name
        is_symbolic = any(isinstance(x, Nodes | View) for x in inputs)
        is_literal = all(isinstance(x, np.ndarray) for x in inputs)
        if op in _IDENTITIES and (is_symbolic or is_literal):
            return inputs
        if not is_symbolic:
            with self._context(eqn, inputs):
                results = _run(eqn, *inputs)
            is_literal &= not checks.is_traced(results)
            return [np.asarray(x) if is_literal and not x.shape and str(x.dtype) in _DTYPES else x for x in results]
        for atom in (*eqn.invars, *eqn.outvars):
            if str(atom.aval.dtype) not in _DTYPES:
                raise primitives.refusal(f"`{op}` on {atom.aval.dtype}")
        if op in _CALLS:
            return self._inlined(eqn, inputs)
        if op == "cond" and eqn.params.get("branches_platforms") is None:
            return self._branches(eqn, self._nodes(inputs[0]), inputs[1:])
        if op == "scan":
            return self._unrolled(eqn, inputs)
        if op == "dynamic_slice":
            starts = [int(self._nodes(x)) for x in inputs[1:]]
            return [indexing.dynamic_slice(self.builder, inputs[0], starts, eqn.params["slice_sizes"])]
        if op == "gather":
            return [indexing.gather(self.builder, eqn, inputs[0], self._nodes(inputs[1]))]
        if isinstance(inputs[0], View) and (view := self._still_a_view(eqn, inputs[0])):
            return [view]
        if (translate := primitives.translator(op)) is None:
            raise primitives.refusal(f"`{op}`")
        results = translate(self.builder, eqn, *map(self._nodes, inputs))
        return [Nodes(np.asarray(x)) for x in (results if eqn.primitive.multiple_results else [results])]

    def _context(self, eqn: Any, inputs: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Where to run an equation that does not depend on the arguments. One with a named axis has no choice.

        An equation from inside a `shard_map` remembers that mesh, so only one of scalars can run anywhere else.
        """
        mesh, has_arrays = jax.sharding.get_abstract_mesh(), any(x.aval.ndim for x in (*eqn.invars, *eqn.outvars))
        is_tied = mesh.manual_axes and (has_arrays or not mesh.are_all_axes_manual)
        if eqn.effects or is_tied or any(x.aval.manual_axis_type.varying for x in eqn.outvars):
            return contextlib.nullcontext()
        return checks.keeping_concrete(inputs) if self.is_differentiated else staging.beside(inputs)

    def _nodes(self, value: Any) -> np.ndarray:
        return value.indices if isinstance(value, Nodes) else self._guarded(nodes_of(self.builder, value))

    def _still_a_view(self, eqn: Any, view: View) -> View | None:
        op, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
        if op == "slice" and set(eqn.params["strides"] or ()) <= {1}:
            starts = [self.builder.constant(start, "int32") for start in eqn.params["start_indices"]]
            return view.sliced(self.builder, starts, shape)
        keeps_order = op == "squeeze" or (op == "reshape" and eqn.params["dimensions"] is None)
        return view.reshaped(shape) if keeps_order else None

    def _branches(self, eqn: Any, which: np.ndarray, inputs: list[Any]) -> list[Nodes]:
        """`lax.cond` and `lax.switch` run every branch. One that is not taken passes no gradient on, not even NaN."""
        builder, results = self.builder, []
        for number, branch in enumerate(eqn.params["branches"]):
            is_taken = builder.apply("eq", int(which), builder.like(number, int(which)))
            inner = _Translator(builder, self.is_differentiated, is_taken)
            guarded = [Nodes(inner._guarded(x.indices)) if isinstance(x, Nodes) else x for x in inputs]
            results.append([self._nodes(x) for x in inner.call(branch, guarded)])
        return [Nodes(indexing.chosen(builder, which, choices)) for choices in zip(*results, strict=True)]

    def _unrolled(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        """A `scan` that has only a carry, as `lax.fori_loop` and `jnp.searchsorted` make."""
        body, first = eqn.params["jaxpr"], len(inputs) - len(eqn.outvars)
        if [x.aval.shape for x in (*eqn.invars, *eqn.outvars)] != [x.shape for x in (*body.in_avals, *body.out_avals)]:
            raise primitives.refusal("`scan` over an array")
        carry = inputs[first:]
        for _ in range(checks.count("the length of a loop", eqn.params["length"], MAX_NODES)):
            carry = self.call(body, inputs[:first] + carry)
        return carry

    def _guarded(self, nodes: np.ndarray) -> np.ndarray:
        """The same values, which inside a branch get a gradient only where it is taken."""
        builder, is_taken = self.builder, self.is_taken
        if is_taken is None or not self.is_differentiated:
            return nodes

        def guard(node: int) -> int:
            if not builder.nodes[node].is_float or builder.value_of(node) is not None:
                return node
            return builder.apply("select_n", is_taken, builder.apply("stop_gradient", node), node)

        return each(guard, nodes)

    def _inlined(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        inner = eqn.params.get("call_jaxpr") or eqn.params.get("jaxpr") or _expanded(eqn)
        if (shortcut := self._by_power_of_2(inner, inputs)) is not None:
            return [shortcut]
        if not (self.is_differentiated and eqn.primitive.name.startswith(("custom_", "call_hi"))):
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
        builder, types = self.builder, [jax.ShapeDtypeStruct.like(x.aval) for x in eqn.invars]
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


def _expanded(eqn: Any) -> Any:
    """The jaxpr that one of JAX's high-level primitives stands for."""
    primitive, types = eqn.params["_prim"], [jax.ShapeDtypeStruct.like(x.aval) for x in eqn.invars]
    return jax.make_jaxpr(primitive.expand)(*primitive.in_tree.unflatten(types))


def _on_device(array: Any) -> jax.Array:
    with checks.keeping_concrete(array):
        return jnp.asarray(array)


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _run(eqn: Any, *inputs: Any) -> list[Any]:
    """Runs one equation in JAX. Under `shard_map`, its literals get back the casts that translation dropped."""
    variables = [Var(atom.aval) for atom in eqn.invars]
    info = jax.api_util.debug_info("jbs", lambda *_: None, (), {}).with_unknown_names()
    jaxpr = Jaxpr((), variables, eqn.outvars, [eqn.replace(invars=variables)], eqn.effects, info)
    lacking = [
        x.aval.manual_axis_type.varying - jax.typeof(y).manual_axis_type.varying
        for x, y in zip(eqn.invars, inputs, strict=True)
    ]
    cast = [jax.lax.pcast(x, tuple(axes), to="varying") if axes else x for x, axes in zip(inputs, lacking, strict=True)]
    return jax.core.eval_jaxpr(jaxpr, (), *cast)
