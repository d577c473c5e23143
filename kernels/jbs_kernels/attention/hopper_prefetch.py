"""The producer warp's prefetches into L1, so that the consumers do not wait for a mask's data when they apply it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import matrix_of


@gluon.jit
def prefetch_mask(inputs: Inputs, batch_head: gl.tensor, corner: gl.tuple, CALL: gl.constexpr) -> None:
    """Prefetches the flags, the ids and the functions' per-token values of the tile at `(first query, first key)`."""
    for index in gl.static_range(len(CALL.terms)):
        _term(TermInputs(*inputs.terms[index]), CALL.terms[index], batch_head, corner, CALL)


@gluon.jit
def _term(term: TermInputs, TERM: gl.constexpr, batch_head: gl.tensor, corner: gl.tuple, CALL: gl.constexpr) -> None:
    if TERM.row_flags is not None:
        _tokens(term.flags[0], TERM.row_flags, CALL.q.length, batch_head, corner[0])
    if TERM.column_flags is not None:
        _tokens(term.flags[1], TERM.column_flags, CALL.k.length, batch_head, corner[1])
    for pair in gl.static_range(len(term.ids)):
        for side in gl.static_range(2):
            _tokens(term.ids[pair][side], TERM.ids[pair][side], TERM.id_sides[side].length, batch_head, corner[side])
    for function in gl.static_range(len(TERM.functions)):
        for index in gl.static_range(len(term.functions[function])):
            _function_array(term.functions[function][index], TERM.functions[function].arrays[index], batch_head, corner)


@gluon.jit
def _function_array(array_ptr: gl.tensor, X: gl.constexpr, batch_head: gl.tensor, corner: gl.tuple) -> None:
    if X.kind == "row" or X.kind == "column":
        _tokens(array_ptr, X.batch_map, X.length, batch_head, corner[0 if X.kind == "row" else 1])


@gluon.jit
def _tokens(
    array_ptr: gl.tensor, MAP: gl.constexpr, LENGTH: gl.constexpr, batch_head: gl.tensor, start: gl.tensor
) -> None:
    """Prefetches the values of 128 tokens."""
    tokens = gl.minimum(start + 4 * gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), LENGTH - 1)
    pointers = matrix_of(array_ptr, MAP, batch_head, LENGTH) + tokens
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)
