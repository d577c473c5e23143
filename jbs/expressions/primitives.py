"""Translates one of JAX's primitives on small arrays of nodes, entry by entry."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jbs.expressions.builder import Builder
from jbs.expressions.indexing import check_size, chosen, each
from jbs.expressions.program import ARITHMETIC, COMPARISONS, ELEMENTARY, Node, widened

_ON_BOOLEANS = {"max": "or", "min": "and"}
# The operation that each reduction repeats.
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul"} | {f"reduce_{op}": op for op in ("max", "min", "and", "or")}
_DIRECT = {op: op for op in (*ARITHMETIC, *ELEMENTARY) if op not in ("convert", "bitcast", "custom")} | {
    "add_any": "add"
}


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"the function uses {what}, which jbs cannot compile")


def translator(op: str) -> Callable[..., Any] | None:
    """A function of the builder, the equation and its operands' nodes, or None if the primitive has none."""
    if op in _MOVES:
        return functools.partial(_moved, _MOVES[op])
    if op in _REDUCTIONS:
        return lambda builder, eqn, x: _reduced(builder, _REDUCTIONS[op], x, eqn.params["axes"])
    if op in _ON_ARRAYS:
        return _ON_ARRAYS[op]
    if op in _DIRECT or op in _ON_ENTRIES:
        return lambda builder, eqn, *xs: each(functools.partial(_ON_ENTRIES.get(op, _direct), builder, eqn), *xs)
    return None


def _apply(builder: Builder, op: str, *args: int) -> int:
    if builder.nodes[args[0]].dtype == "bool":
        op = _ON_BOOLEANS.get(op, op)
        args = tuple(builder.convert(arg, "int32") for arg in args) if op in COMPARISONS else args
    return builder.apply(op, *args)


def _direct(builder: Builder, eqn: Any, *args: int) -> int:
    op = _DIRECT[eqn.primitive.name]
    if op in ("pow", "mul"):  # Their arguments may have different dtypes.
        args = tuple(builder.convert(arg, widened(eqn.outvars[0].aval.dtype)) for arg in args)
    return _apply(builder, op, *args)


def _power(builder: Builder, base: int, exponent: int) -> int:
    if exponent < 0:
        return builder.apply("div", builder.like(1, base), _power(builder, base, -exponent))
    if exponent < 2:
        return base if exponent else builder.like(1, base)
    square = _power(builder, builder.apply("mul", base, base), exponent // 2)
    return builder.apply("mul", square, base) if exponent % 2 else square


def _bitcast(builder: Builder, eqn: Any, x: int) -> int:
    source, result = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if not source.itemsize == result.itemsize >= 4:
        raise refusal(f"`bitcast_convert_type` from {source} to {result}")
    return builder.add(Node("bitcast", result.name, (x,)))


def _sorts_before(op: str, builder: Builder, eqn: Any, a: int, b: int) -> int:
    """A comparison in which NaN is the greatest value."""
    holds = _apply(builder, op, a, b)
    if not builder.nodes[a].is_float:
        return holds
    is_last = builder.apply("ne", b, b)
    return builder.apply(
        "or", holds, is_last if op == "le" else builder.apply("and", is_last, builder.apply("eq", a, a))
    )


def _polynomial(builder: Builder, eqn: Any, x: int, *terms: int) -> int:
    return functools.reduce(lambda total, term: builder.apply("add", builder.apply("mul", total, x), term), terms[::-1])


def _reduced(builder: Builder, op: str, nodes: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    kept = [size for axis, size in enumerate(nodes.shape) if axis not in axes]
    parts = np.moveaxis(nodes, axes, range(len(axes))).reshape(-1, *kept)
    return functools.reduce(lambda a, b: each(functools.partial(_apply, builder, op), a, b), parts)


def _first_extreme(beats: str, builder: Builder, eqn: Any, nodes: np.ndarray) -> np.ndarray:
    """`argmax` or `argmin`. The first NaN beats everything."""

    def place(best: int, *others: int) -> int:
        found = builder.constant(0, eqn.params["index_dtype"])
        for number, x in enumerate(others, 1):
            wins = _apply(builder, beats, x, best)
            if builder.nodes[x].is_float:
                is_first_nan = builder.apply("and", builder.apply("ne", x, x), builder.apply("eq", best, best))
                wins = builder.apply("or", wins, is_first_nan)
            best, found = (
                builder.apply("select_n", wins, best, x),
                builder.apply("select_n", wins, found, builder.like(number, found)),
            )
        return found

    return each(place, *np.moveaxis(nodes, eqn.params["axes"][0], 0))


def _dot(builder: Builder, eqn: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = eqn.outvars[0].aval

    def matrices(x: np.ndarray, contracted: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (contracted, batch))
        x = each(lambda node: builder.convert(node, widened(result.dtype)), x)
        return np.moveaxis(x, (*contracted, *batch), range(len(contracted) + len(batch))).reshape(*sizes, -1)

    a, b = map(matrices, (a, b), *eqn.params["dimension_numbers"])
    products = each(functools.partial(builder.apply, "mul"), a[..., :, None], b[..., None, :])
    return _reduced(builder, "add", products, (0,)).reshape(result.shape)


def _moved(move: Callable[..., Any], builder: Builder, eqn: Any, *operands: np.ndarray) -> Any:
    check_size(eqn.outvars[0].aval.shape)
    return move(eqn.params, eqn.outvars[0].aval.shape, *operands)


def _broadcast(params: Any, shape: Any, x: np.ndarray) -> np.ndarray:
    added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(params: Any, shape: Any, x: np.ndarray) -> np.ndarray:
    return x[*map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim)]


# The primitives that only move entries, given their parameters, the shape of their first result, and their operands.
_MOVES: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda params, shape, x: x.reshape(shape),
    "reshape": lambda params, shape, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape),
    "transpose": lambda params, shape, x: x.transpose(params["permutation"]),
    "rev": lambda params, shape, x: np.flip(x, params["dimensions"]),
    "concatenate": lambda params, shape, *xs: np.concatenate(xs, params["dimension"]),
    "stack": lambda params, shape, *xs: np.stack(xs, params["axis"]),
    "split": lambda params, shape, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "unstack": lambda params, shape, x: np.moveaxis(x, params["axis"], 0),
}
_ON_ARRAYS: dict[str, Any] = {
    "select_n": lambda builder, eqn, which, *choices: chosen(builder, which, choices),
    "argmax": functools.partial(_first_extreme, "gt"),
    "argmin": functools.partial(_first_extreme, "lt"),
    "dot_general": _dot,
}
_ON_ENTRIES: dict[str, Any] = {
    "convert_element_type": lambda builder, eqn, x: builder.convert(x, eqn.params["new_dtype"]),
    "bitcast_convert_type": _bitcast,
    "round": lambda builder, eqn, x: builder.apply("round", x, value=int(eqn.params["rounding_method"])),
    "clamp": lambda builder, eqn, least, x, most: builder.apply("min", builder.apply("max", x, least), most),
    "square": lambda builder, eqn, x: _power(builder, x, 2),
    "integer_pow": lambda builder, eqn, x: _power(builder, x, eqn.params["y"]),
    "one_minus_square": lambda builder, eqn, x: builder.apply("sub", builder.like(1, x), _power(builder, x, 2)),
    "polynomial": _polynomial,
    "lt_to": functools.partial(_sorts_before, "lt"),
    "le_to": functools.partial(_sorts_before, "le"),
}
