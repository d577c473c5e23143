"""The producer warp's prefetches into L1, so that the consumers do not wait for a tile's segment ids or function arrays."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import matrix_of


@gluon.jit
def prefetch(
    inputs: Inputs,
    batch_head: gl.tensor,
    q_start: gl.tensor,
    kv_start: gl.tensor,
    is_masked: gl.tensor,
    CALL: gl.constexpr,
) -> None:
    """Prefetches what the consumers will read for the tile at that corner."""
    if CALL.score is not None:
        _function_arrays(inputs.score, CALL.score, batch_head, q_start, kv_start)
    if CALL.dropout is not None:
        _function_arrays(inputs.dropout, CALL.dropout, batch_head, q_start, kv_start)
    if is_masked:
        for term in gl.static_range(len(CALL.terms)):
            _term_arrays(TermInputs(*inputs.terms[term]), CALL.terms[term], batch_head, q_start, kv_start)


@gluon.jit
def _term_arrays(
    term: TermInputs, TERM: gl.constexpr, batch_head: gl.tensor, q_start: gl.tensor, kv_start: gl.tensor
) -> None:
    for pair in gl.static_range(len(term.ids)):
        for side in gl.static_range(2):
            start = kv_start if side else q_start
            _run(term.ids[pair][side], TERM.ids[pair][side], TERM.id_sides[side].length, batch_head, start, 4)
    for index in gl.static_range(len(TERM.functions)):
        _function_arrays(term.functions[index], TERM.functions[index], batch_head, q_start, kv_start)


@gluon.jit
def _function_arrays(
    arrays: gl.tuple, FUNCTION: gl.constexpr, batch_head: gl.tensor, q_start: gl.tensor, kv_start: gl.tensor
) -> None:
    for index in gl.static_range(len(arrays)):
        _function_array(arrays[index], FUNCTION.arrays[index], batch_head, q_start, kv_start)


@gluon.jit
def _function_array(
    array: gl.tensor, X: gl.constexpr, batch_head: gl.tensor, q_start: gl.tensor, kv_start: gl.tensor
) -> None:
    if X.kind == "row":
        _run(array, X.batch_map, X.length, batch_head, q_start, 4)
    elif X.kind == "column":
        _run(array, X.batch_map, X.length, batch_head, kv_start, 4)
    elif X.kind == "distance":
        _run(array, X.batch_map, X.length, batch_head, gl.maximum(X.origin + q_start - kv_start - 127, 0), 8)


@gluon.jit
def _run(
    array_ptr: gl.tensor,
    MAP: gl.constexpr,
    LENGTH: gl.constexpr,
    batch_head: gl.tensor,
    start: gl.tensor,
    STRIDE: gl.constexpr,
) -> None:
    """Prefetches `32 * STRIDE` entries from `start`."""
    entries = gl.minimum(start + STRIDE * gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), LENGTH - 1)
    pointers = matrix_of(array_ptr, MAP, batch_head, LENGTH) + entries
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)
