"""Derives the backward pass of a bound score function. JAX differentiates it, and the result is traced."""

import functools
from typing import Any, NamedTuple

import jax

from jbs.expressions.builder import Builder
from jbs.expressions.program import LEAVES, Node, Program, evaluate, needed
from jbs.expressions.tracing import trace


class Derivatives(NamedTuple):
    """A program that reads the same arrays as the function's own, and whose first output is the function's value."""

    program: Program
    factor: float  # by which each derivative has yet to be multiplied


@functools.lru_cache(256)
def of_product(program: Program) -> Derivatives:
    """The second output is the derivative with respect to `q . k`. If that is constant, there is no second output."""
    builder, (slope,) = _differentiated(program, [Node("product", "float32")])
    factor, rest = builder.factors(slope)
    if (value := builder.value_of(rest)) is not None:
        return Derivatives(program, factor * float(value))
    return Derivatives(builder.finish(*program.outputs, rest).program, factor)


@functools.lru_cache(256)
def of_arrays(program: Program, numbers: tuple[int, ...]) -> Program:
    """After the value come two outputs for each of those arrays: the derivative, and any index into a table."""
    reads = [program.reads[number] for number in numbers]
    builder, slopes = _differentiated(program, reads)
    places = [node.args[0] if node.args else builder.constant(0, "int32") for node in reads]
    pairs = [x for slope, place in zip(slopes, places, strict=True) for x in (builder.convert(slope, "float32"), place)]
    return builder.finish(*program.outputs, *pairs).program


def may_be_nan(program: Program) -> bool:
    """Whether a derivative can be NaN or infinite where a mask hides the score, as that of `score * log(i - j)` is.

    If it depends on nothing that varies but `q . k`, then it is no more likely to be there than anywhere else.
    """
    return any(
        program.nodes[index].op in set(LEAVES) - {"product"} for index in needed(program.nodes, program.outputs[1:])
    )


def _differentiated(program: Program, varied: list[Node]) -> tuple[Builder, list[int]]:
    """A builder that starts with the program's nodes, and the derivative of its output for each of some leaves."""
    builder = Builder()
    builder.arrays = [None] * len(program.reads)
    indices = {node: builder.add(node) for node in (*program.nodes, *varied)}
    leaves = {node: index for node, index in indices.items() if node.op in LEAVES}

    def value(*args: Any) -> jax.Array:
        given = dict(zip(leaves, args, strict=True))
        return evaluate(program, lambda node, *_: given[node])[0]

    gradient = jax.grad(value, [list(leaves).index(node) for node in varied])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        function = trace("the derivative of score_mod", gradient, [node.dtype for node in leaves])
    return builder, builder.inline(function, list(leaves.values()))
