"""Writes a `Program` as a Triton function, which both the portable kernels and the Gluon kernels can inline.

The function takes `(products, rows, columns, distances, values)`, where `values` has what the kernel loaded from each
array, or a pointer for a table. For a program that is not bound to a matrix, `values` has its arguments instead. The
function returns a tuple. Each value keeps the smallest shape that it can have, and the function creates no tile of its
own, since in Gluon that would need a layout.
"""

from collections.abc import Mapping

import numpy as np

from jbs.expressions.program import Node, Program

_TEMPLATES = {
    "product": "products",
    "row": "rows",
    "column": "columns",
    "distance": "distances",
    **{
        op: f"{{0}} {symbol} {{1}}"
        for op, symbol in zip(("lt", "le", "gt", "ge", "eq", "ne"), ("<", "<=", ">", ">=", "==", "!="), strict=True)
    },
    **{
        op: f"{{0}} {symbol} {{1}}"
        for op, symbol in zip(("add", "sub", "mul", "and", "or", "xor"), "+-*&|^", strict=True)
    },
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "sign": "tl.where({0} > 0, {one}, tl.where({0} < 0, -{one}, {0}))",
    "select_n": "tl.where({0}, {2}, {1})",
    "is_finite": "tl.abs({0}) < float('inf')",
    "stop_gradient": "{0}",
    "custom": "{0}",
    "div": "helpers.divide({0}, {1})[0]",
    "rem": "helpers.divide({0}, {1})[1]",
    # A shift by the whole width or more is undefined on a GPU.
    "shift_left": "tl.where({1}.to({unsigned}) < {bits}, {0} << {1}, {zero})",
    "shift_right_logical": (
        "tl.where({1}.to({unsigned}) < {bits}, ({0}.to({unsigned}) >> {1}.to({unsigned})).to({dtype}), {zero})"
    ),
    "shift_right_arithmetic": (
        "({0}.to({signed}) >> tl.minimum({1}.to({unsigned}), {bits} - 1).to({signed})).to({dtype})"
    ),
}
# The functions that are CUDA's own. The interpreter has a stand-in for each.
LIBDEVICE = (
    *("pow", "atan2", "floor", "ceil", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "log2"),
)
_ON_FLOATS = {
    **{op: f"libdevice.{op}({{args}})" for op in LIBDEVICE},
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "div": "libdevice.div_rn({0}, {1})",
    "rem": "libdevice.fmod({0}, {1})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "logistic": "{one} / ({one} + libdevice.exp(-{0}))",
}
_APPROXIMATE = {
    "div": "{0} / {1}",
    "exp": "tl.exp({0})",
    "tanh": "helpers.fast_tanh({0})",
    "logistic": "helpers.fast_logistic({0})",
}


def source_of(program: Program, last_entries: Mapping[int, int], *, is_approximate: bool) -> str:
    """The source of the function.

    Args:
        program: A bound program, or one that reads no array.
        last_entries: For the number of a table, its last index. Give it if a tile can reach outside the matrix, where
            an index need not be in range.
        is_approximate: Whether what depends on `q . k` or an argument may use the hardware's coarser functions.
    """
    lines, nodes = ["def function(products, rows, columns, distances, values):"], program.nodes
    of_product: set[int] = set()
    for index, node in enumerate(nodes):
        if node.op in ("product", "argument") or of_product.intersection(node.args):
            of_product.add(index)
        # Explicit multiply-adds make every kernel round a score in the same way.
        fused = [x for x in node.args if x in of_product and nodes[x].op == "mul" and nodes[x].is_float]
        if node.op in ("add", "sub") and fused:
            code = _multiply_add(node, fused[0], nodes[fused[0]])
        elif node.op == "gather":
            place = f"v{node.args[0]}"
            if node.value in last_entries:
                place = f"tl.minimum(tl.maximum({place}, 0), {last_entries[node.value]})"
            code = f"tl.load(values[{node.value}] + {place}).to({_dtype(node.dtype)})"
        else:
            is_coarse = is_approximate and index in of_product and node.dtype == "float32"
            code = _expression(node, nodes[node.args[0]] if node.args else node, is_coarse)
        lines.append(f"v{index} = {code}")
    lines.append(f"return ({''.join(f'v{output}, ' for output in program.outputs)})")
    return "\n    ".join(lines) + "\n"


def _expression(node: Node, first: Node, is_approximate: bool) -> str:
    args, dtype = [f"v{arg}" for arg in node.args], _dtype(node.dtype)
    if node.op == "constant":
        return _constant(node.constant)
    if node.op in ("load", "by_distance", "argument"):
        return f"values[{node.value}].to({dtype})"
    if node.op == "convert":
        return _converted(args[0], first, node)
    if node.op == "bitcast":
        return f"{args[0]}.to({dtype}, bitcast=True)"
    if node.op == "round":
        return f"libdevice.{'rint' if node.value else 'round'}({args[0]})"
    templates = _TEMPLATES | (_ON_FLOATS if node.is_float else {}) | (_APPROXIMATE if is_approximate else {})
    bits, (zero, one) = 8 * np.dtype(node.dtype).itemsize, map(_constant, np.array([0, 1], node.dtype))
    names = {
        "dtype": dtype,
        "bits": bits,
        "signed": f"tl.int{bits}",
        "unsigned": f"tl.uint{bits}",
        "zero": zero,
        "one": one,
    }
    return templates[node.op].format(*args, args=", ".join(args), **names)


def _multiply_add(node: Node, index: int, product: Node) -> str:
    (a, b), is_first = product.args, node.args[0] == index
    signs = ("", "") if node.op == "add" else ("", "-") if is_first else ("-", "")
    return f"tl.fma(v{a}, {signs[0]}v{b}, {signs[1]}v{node.args[is_first]})"


def _converted(value: str, source: Node, node: Node) -> str:
    """A float becomes an integer as in XLA: NaN gives 0, and a value out of range gives the nearest limit."""
    if node.dtype == "bool":
        return f"{value} != 0"
    if node.is_float or not source.is_float:
        return f"{value}.to({_dtype(node.dtype)})"
    limits, to_float, to_int = np.iinfo(node.dtype), np.dtype(source.dtype).type, np.dtype(node.dtype).type
    is_large, least = f"{value} >= {_constant(to_float(limits.max))}", _constant(to_float(limits.min))
    inside = f"tl.where(({value} != {value}) | ({is_large}), 0.0, tl.maximum({value}, {least}))"
    return f"tl.where({is_large}, {_constant(to_int(limits.max))}, {inside}.to({_dtype(node.dtype)}))"


def _constant(value: np.generic) -> str:
    """A float is given by its bits, because Triton would round a literal to float32."""
    if isinstance(value, np.floating):
        return f"{_constant(value.view(f'uint{8 * value.itemsize}'))}.to({_dtype(value.dtype.name)}, bitcast=True)"
    return f"tl.cast({value.item()}, {_dtype(value.dtype.name)})"


def _dtype(name: str) -> str:
    return "tl.int1" if name == "bool" else f"tl.{name}"
