"""`Program`: a function of scalars as a list of nodes, and its evaluation in JAX.

A node's `op` is either a primitive of `jax.lax`, with JAX's meaning, or one of these:

| Op | Its value |
|---|---|
| `constant` | `value` |
| `convert`, `bitcast` | Its argument, as `dtype` |
| `custom` | Its first argument. The others are pairs of an input and the derivative with respect to that input. |
| `argument`, `index` | Only until a function is bound to a matrix: argument number `value`, and an entry of an array |
| `product`, `row`, `column`, `distance` | At an entry of the matrix: `q . k`, the two indices, and `row - column` |
| `load` | That entry of an array which broadcasts to the matrix |
| `by_distance` | Entry `distance + S - 1` of a `[..., 1, T + S - 1]` array |
| `gather` | The entry of a `[..., 1, size]` array at its argument, which is in range |

A node that reads an array has that array's number as its `value`. Floats narrower than float32 are widened as they are
read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.core.operand import Operand

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# These take one instruction, or a few.
ARITHMETIC = (
    *COMPARISONS,
    *("add", "sub", "mul", "neg", "abs", "sign", "max", "min", "and", "or", "xor", "not", "is_finite"),
    *(
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
        "select_n",
        "convert",
        "bitcast",
        "stop_gradient",
        "custom",
    ),
)
ELEMENTARY = (
    *("div", "rem", "pow", "atan2", "floor", "ceil", "round", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "log2"),
)
READS = ("index", "load", "by_distance", "gather")
LEAVES = ("argument", "product", "row", "column", "distance", *READS)


class Node(NamedTuple):
    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier nodes
    value: Any = None  # A floating constant is kept as text, so that NaN equals itself and -0.0 differs from 0.0.

    @property
    def constant(self) -> Any:
        return np.dtype(self.dtype).type(self.value)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclasses.dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def reads(self) -> list[Node]:
        """The node that reads each array, in the arrays' order."""
        return [node for node in self.nodes if node.op in READS]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """A program and its arrays. New values of the arrays do not recompile.

    Once the function is bound to a matrix, each array has two axes after its batch axes, or is a sparse `Operand`.
    """

    program: Program = dataclasses.field(metadata={"static": True})
    arrays: tuple[Any, ...]

    @property
    def kinds(self) -> list[str]:
        """What each array of a bound function has an entry for."""
        return [kind_of(node, x) for node, x in zip(self.program.reads, self.arrays, strict=True)]


def kind_of(node: Node, array: Any) -> str:
    """One of "head", "row", "column", "entry", "distance" and "table"."""
    if node.op != "load":
        return "table" if node.op == "gather" else "distance"
    if isinstance(array, Operand):
        return "entry"
    return (("head", "column"), ("row", "entry"))[array.shape[-2] != 1][array.shape[-1] != 1]


def widened(dtype: Any) -> str:
    """The dtype in which a program holds values of `dtype`."""
    return "float32" if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4 else np.dtype(dtype).name


def needed(
    nodes: Sequence[Node], outputs: Sequence[int], is_known: Callable[[int], bool] = lambda _: False
) -> list[int]:
    """The nodes that some outputs depend on, in order. It does not look behind a node that `is_known`."""
    found = set(outputs)
    for index in range(max(outputs, default=0), -1, -1):
        if index in found and not is_known(index):
            found.update(nodes[index].args)
    return sorted(found)


def apply(node: Node, *args: jax.Array) -> jax.Array:
    """The value of a node that is not a leaf, given arguments of one shape."""
    if node.op == "convert":
        return args[0].astype(node.dtype)
    if node.op == "bitcast":
        return jax.lax.bitcast_convert_type(args[0], node.dtype)
    if node.op == "custom":
        return _with_derivatives(args[0], args[1::2], args[2::2])
    if node.op == "round":
        return jax.lax.round(args[0], jax.lax.RoundingMethod(node.value))
    return getattr(jax.lax, f"bitwise_{node.op}" if node.op in ("and", "or", "xor", "not") else node.op)(*args)


def evaluate(program: Program, leaf: Callable[..., Any], inner: Callable[..., jax.Array] = apply) -> list[jax.Array]:
    """Runs a program on arrays that broadcast together. `leaf(node, *args)` gives the value of each of the `LEAVES`."""
    values: list[Any] = []
    for node in program.nodes:
        args = [values[arg] for arg in node.args]
        if node.op == "constant":
            values.append(node.constant)
        elif node.op in LEAVES:
            values.append(jnp.asarray(leaf(node, *args), node.dtype))
        else:
            values.append(inner(node, *jnp.broadcast_arrays(*args)))
    return [jnp.asarray(values[output]) for output in program.outputs]


@jax.custom_jvp
def _with_derivatives(value: jax.Array, inputs: Sequence[jax.Array], derivatives: Sequence[jax.Array]) -> jax.Array:
    return value


@_with_derivatives.defjvp
def _with_derivatives_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    value, _, derivatives = primals
    tangent = sum((slope * x).astype(value.dtype) for slope, x in zip(derivatives, tangents[1], strict=True))
    return _with_derivatives(*primals), tangent  # `value` itself has no gradient, which a higher order would need.
