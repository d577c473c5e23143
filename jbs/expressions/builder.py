"""`Builder`: assembles a `Program`, sharing equal nodes and simplifying each new one.

It tracks the bounds of every integer. They remove the tests for negative and large indices that `jax.numpy` adds to
each lookup, which reveals that `bias[h, i, j]` reads an ordinary matrix.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbs.base.checks import Pair
from jbs.expressions.program import COMPARISONS, READS, Function, Node, Program, needed, widened

MAX_NODES = 4096
_FOLDED: dict[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)}
_FOLDED |= {"and": operator.and_, "or": operator.or_, "not": operator.invert, "max": np.maximum, "min": np.minimum}


def is_ordinary(factor: float) -> bool:
    """Whether a constant factor is far enough from 0 and from infinity to be combined with others."""
    return 1e-20 < abs(factor) < 1e20


class Builder:
    """Each method returns the index of a node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arrays: list[Any] = []
        self._indices: dict[Node, int] = {}
        self._bounds: dict[int, Pair] = {}
        self._of_product: set[int] = set()  # the nodes that depend on `q . k`

    def add(self, node: Node, bounds: Pair | None = None) -> int:
        """Adds a node as it is. `bounds` are its least and greatest values, and are ignored if they would wrap."""
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            if index == MAX_NODES:
                raise ValueError(
                    f"the function takes over {MAX_NODES:,} scalar operations: compute part of it beforehand"
                )
            self.nodes.append(node)
            if node.op == "product" or self._of_product.intersection(node.args):
                self._of_product.add(index)
            if not node.is_float:
                least, most = _limits(node.dtype)
                self._bounds[index] = bounds if bounds and least <= bounds[0] <= bounds[1] <= most else (least, most)
        return index

    def constant(self, value: Any, dtype: Any) -> int:
        if "float" in (dtype := widened(dtype)):
            with np.errstate(over="ignore"):
                return self.add(Node("constant", dtype, value=repr(float(np.dtype(dtype).type(value)))))
        return self.add(Node("constant", dtype, value=int(value)), (int(value), int(value)))

    def like(self, value: Any, node: int) -> int:
        """A constant of that node's dtype."""
        return self.constant(value, self.nodes[node].dtype)

    def value_of(self, node: int) -> Any:
        """The value of a constant, and otherwise None."""
        return self.nodes[node].constant if self.nodes[node].op == "constant" else None

    def read(self, op: str, array: Any, *args: int, bounds: Pair | None = None) -> int:
        """A node of one of the `READS`."""
        number = next((n for n, known in enumerate(self.arrays) if known is array), len(self.arrays))
        self.arrays[number : number + 1] = [array]
        dtype = array.dtype if hasattr(array, "dtype") else array.data.dtype
        return self.add(Node(op, widened(dtype), args, number), bounds)

    def index(self, array: Any, indices: Sequence[int]) -> int:
        """An entry of an array. The indices are int32, and in range."""
        return self.read("index", array, *indices)

    def convert(self, node: int, dtype: Any) -> int:
        name, value = np.dtype(dtype).name, self.value_of(node)
        if self.nodes[node].dtype == name:
            return node
        if value is not None and (not self.nodes[node].is_float or "float" in name):
            with np.errstate(over="ignore"):
                return self.constant(np.asarray(value).astype(dtype), dtype)
        converted = self.add(Node("convert", name, (node,)), self._bounds.get(node))
        return self.convert(converted, widened(dtype))

    def apply(self, op: str, *args: int, value: Any = None) -> int:
        """Applies an elementwise operation to nodes of one dtype."""
        dtype = "bool" if op in (*COMPARISONS, "is_finite") else self.nodes[args[op == "select_n"]].dtype
        values = [self.value_of(arg) for arg in args]
        if op in _FOLDED and all(x is not None for x in values):
            with np.errstate(all="ignore"):
                return self.constant(_FOLDED[op](*values), dtype)
        if op in ("add", "mul", "and", "or") and values[0] is not None:
            args, values = args[::-1], values[::-1]
        if op == "select_n" and values[0] is not None:
            return args[1 + int(values[0])]
        simplify = self._simpler_float if self.nodes[args[-1]].is_float else self._simpler_integer
        if (simpler := simplify(op, args, values)) is not None:
            return simpler
        return self.add(Node(op, dtype, args, value), self._bounds_of(op, args))

    def factors(self, node: int) -> tuple[float, int]:
        """Splits a node into a constant factor and the rest."""
        op, _, args, _ = self.nodes[node]
        if op == "mul" and (factor := self.value_of(args[1])) is not None and is_ordinary(factor):
            return float(factor), args[0]
        return 1.0, node

    def inline(self, function: Function, arguments: Sequence[int]) -> list[int]:
        """Copies a function into this builder, and returns its outputs."""
        copies: list[int] = []
        for node in function.program.nodes:
            args = [copies[arg] for arg in node.args]
            if node.op == "argument":
                copies.append(arguments[node.value])
            elif node.op == "index":
                copies.append(self.index(function.arrays[node.value], args))
            elif node.op == "constant":
                copies.append(self.constant(node.constant, node.dtype))
            elif node.op == "bitcast" or widened(node.dtype) != node.dtype:
                copies.append(self.add(node._replace(args=tuple(args))))
            elif node.op == "convert":
                copies.append(self.convert(args[0], node.dtype))
            else:
                copies.append(self.apply(node.op, *args, value=node.value))
        return [copies[output] for output in function.program.outputs]

    def finish(self, *outputs: int) -> Function:
        """The function of those outputs. Each node that reads an array gets a number of its own for it."""
        numbers: dict[int, int] = {}
        nodes: list[Node] = []
        arrays = []
        for index in needed(self.nodes, outputs):
            node = self.nodes[index]
            if node.op in READS:
                arrays.append(self.arrays[node.value])
                node = node._replace(value=len(arrays) - 1)
            numbers[index] = len(nodes)
            nodes.append(node._replace(args=tuple(numbers[arg] for arg in node.args)))
        return Function(Program(tuple(nodes), tuple(numbers[output] for output in outputs)), tuple(arrays))

    def _simpler_float(self, op: str, args: Sequence[int], values: Sequence[Any]) -> int | None:
        """It changes the rounding only of what depends on `q . k`, which is never exact anyway."""
        if op == "mul" and values[1] == 1:
            return args[0]
        if not self._of_product.intersection(args):
            return None
        if op == "div" and values[1] is not None and is_ordinary(values[1]):
            return self.apply("mul", args[0], self.like(1 / float(values[1]), args[0]))
        if op == "div" and values[1] is None and args[1] not in self._of_product:
            return self.apply("mul", args[0], self.apply("div", self.like(1, args[1]), args[1]))
        if op != "mul":
            return None
        (left_factor, left), (right_factor, right) = map(self.factors, args)
        if values[1] is not None and left != args[0] and is_ordinary(left_factor * values[1]):
            return self.apply("mul", left, self.like(left_factor * float(values[1]), left))
        if values[1] is None and (left, right) != tuple(args) and is_ordinary(left_factor * right_factor):
            return self.apply("mul", self.apply("mul", left, right), self.like(left_factor * right_factor, left))
        return None

    def _simpler_integer(self, op: str, args: Sequence[int], values: Sequence[Any]) -> int | None:
        if len(args) != 2:
            return args[0] if op == "abs" and self._bounds[args[0]][0] >= 0 else None
        (a, b), is_bool = args, self.nodes[args[0]].dtype == "bool"
        (a_least, a_most), (b_least, b_most) = self._bounds[a], self._bounds[b]
        if values[1] is not None and (op, values[1]) in (("add", 0), ("sub", 0), ("or", 0), ("mul", 1), ("div", 1)):
            return a
        if is_bool and op in ("and", "or") and values[1] is not None:
            return a if op == "and" and values[1] else b
        if op in ("max", "min") and (a_most <= b_least or b_most <= a_least):
            return b if (a_most <= b_least) == (op == "max") else a
        if op in COMPARISONS[:4] and (found := _FOLDED[op](a_least, b_most)) == _FOLDED[op](a_most, b_least):
            return self.constant(found, "bool")
        if op == "sub":
            return self._as_distance(a, b)
        if op in COMPARISONS and max(a_most - b_least, b_most - a_least) < 2**31:
            distance = self._as_distance(a, b)
            return None if distance is None else self.apply(op, distance, self.like(0, distance))
        return None

    def _as_distance(self, a: int, b: int) -> int | None:
        """`a - b` in terms of `distance`, if one is the row plus something and the other the column plus something."""
        if self.nodes[a].dtype != "int32":
            return None
        (first, added), (second, subtracted) = self._shifted(a), self._shifted(b)
        if {self.nodes[first].op, self.nodes[second].op} != {"row", "column"}:
            return None
        row, column = (first, second) if self.nodes[first].op == "row" else (second, first)
        distance = self.add(Node("distance", "int32"), self._bounds_of("sub", (row, column)))
        shift = (
            added if subtracted is None else self.apply("sub", self.like(0, a) if added is None else added, subtracted)
        )
        distance = distance if first == row else self.apply("neg", distance)
        return distance if shift is None else self.apply("add", distance, shift)

    def _shifted(self, node: int) -> tuple[int, int | None]:
        op, _, args, _ = self.nodes[node]
        return (args[0], args[1]) if op == "add" else (node, None)

    def _bounds_of(self, op: str, args: Sequence[int]) -> Pair | None:
        if any(arg not in self._bounds for arg in args):
            return None
        a, b = self._bounds[args[0]], self._bounds[args[-1]]
        if op == "select_n":
            return min(self._bounds[args[1]][0], b[0]), max(self._bounds[args[1]][1], b[1])
        if op in ("neg", "abs"):
            return (-a[1], -a[0]) if op == "neg" else (0, max(-a[0], a[1]))
        if op == "and" and b[0] >= 0:
            return 0, b[1]
        if op == "shift_right_arithmetic" and b[0] == b[1] >= 0 and a[0] >= 0:
            return a[0] >> b[0], a[1] >> b[0]
        if op in ("add", "sub", "mul", "max", "min"):
            combine = {"max": max, "min": min}.get(op) or _FOLDED[op]
            corners = [combine(x, y) for x in a for y in b]
            return min(corners), max(corners)
        return None


def _limits(dtype: str) -> Pair:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
