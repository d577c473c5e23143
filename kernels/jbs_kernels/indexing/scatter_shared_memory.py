"""A deterministic shared-memory scatter along rows, which writes each row of the result to global memory once.

One program is one warp. It keeps a window of `CONFIG.window` stored entries of a result row in shared memory, and
streams the source row past it, 32 entries at a time. Lanes that hit the same entry write in lane order, so sums match
those of a serial loop, and without sums the last value wins. Triton cannot express these steps, so they are inline PTX,
which the interpreter cannot run.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import csr_column, csr_row_range, look_up_slot, offsets, panel_index
from jbs_kernels.indexing.gather_scatter import wrap_index

_CLEAR = tl.constexpr("st.shared.v4.b32 [$1], {0, 0, 0, 0}; bar.warp.sync -1; mov.b32 $0, 0;")
_READ = tl.constexpr("ld.shared.b32 $0, [$1];")


@triton.constexpr_function
def _scatter_ptx(adds: bool, dtype: tl.dtype) -> str:
    """The PTX in which each lane adds or stores the value $2 at the shared address $1, or skips it if that is -1.

    `match.any` finds the lanes that have the same address. For a store, only the highest of them writes. For a sum,
    they add one after another, from the lowest up.
    """
    if not adds:
        return """{
            .reg .b32 peers, later; .reg .pred p;
            match.any.sync.b32 peers, $1, -1;
            mov.u32 later, %lanemask_gt; and.b32 peers, peers, later;
            setp.ge.s32 p, $1, 0; setp.eq.and.s32 p, peers, 0, p;
            @p st.shared.b32 [$1], $2;
            bar.warp.sync -1;
            mov.b32 $0, 0;
        }"""
    kind = "f32" if dtype.is_floating() else "s32"
    return f"""{{
        .reg .b32 peers, earlier, rank, last, turn, sum; .reg .pred p;
        match.any.sync.b32 peers, $1, -1;
        mov.u32 earlier, %lanemask_lt; and.b32 peers, peers, earlier; popc.b32 rank, peers;
        setp.lt.s32 p, $1, 0; selp.b32 rank, -1, rank, p;
        redux.sync.max.s32 last, rank, -1;
        mov.b32 turn, 0; mov.b32 sum, 0;
        AGAIN:
        setp.eq.s32 p, rank, turn;
        @p ld.shared.b32 sum, [$1]; add.{kind} sum, sum, $2; @p st.shared.b32 [$1], sum;
        bar.warp.sync -1;
        add.s32 turn, turn, 1; setp.le.s32 p, turn, last; @p bra.uni AGAIN;
        mov.b32 $0, 0;
    }}"""


@triton.constexpr_function
def _window_ptx(entries: int) -> str:
    """The PTX that declares a window of 32-bit `entries` in shared memory, and returns its address."""
    return f"{{ .shared .align 16 .b32 window[{entries}]; mov.u32 $0, window; }}"


@triton.jit
def scatter_shared_memory_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    csr: tl.tuple,
    out_csr: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    OUT: tl.constexpr,
    SUMMED: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters one row, a window at a time: zeroes the window, scatters into it, and stores it in the result.

    A row's windows are dealt round-robin to its `num_splits` programs. A window is a multiple of 128 entries.
    """
    tl.static_assert(CONFIG.num_warps == 1)
    row = tl.program_id(0) // CONFIG.num_splits % X.rows
    first_batch = tl.program_id(0) // (CONFIG.num_splits * X.rows) * SUMMED
    out_begin, out_end = csr_row_range(out_csr, OUT, first_batch, row // OUT.block_rows)
    length = tl.minimum(out_end - out_begin, OUT.grid_columns) * OUT.block_columns
    window = tl.inline_asm_elementwise(_window_ptx(CONFIG.window), "=r", [], tl.int32, False, 1)
    for window_index in range(tl.program_id(0) % CONFIG.num_splits, tl.cdiv(length, CONFIG.window), CONFIG.num_splits):
        window_start = window_index * CONFIG.window
        window_length = tl.minimum(length - window_start, CONFIG.window)
        for start in range(0, window_length, 128):
            tl.inline_asm_elementwise(_CLEAR, "=r,r", [window + 4 * start + 16 * tl.arange(0, 32)], tl.int32, False, 1)
        for summand in range(SUMMED):
            target = (slot_map, first_batch, out_begin, window_start, window_length, window)
            _scatter_into_window(
                x_ptr, index_ptr, csr, first_batch + summand, row, target, X, INDEX, OUT, ADDS, CONFIG.unroll
            )
        for start in range(0, window_length, 128):
            positions = start + tl.arange(0, 128)
            words = tl.inline_asm_elementwise(_READ, "=r,r", [window + 4 * positions], tl.int32, False, 1)
            panel = panel_index(OUT, first_batch, out_begin + (window_start + positions) // OUT.block_columns)
            out_offsets = offsets(OUT, panel, row % OUT.block_rows, (window_start + positions) % OUT.block_columns)
            tl.store(
                out_ptr + out_offsets,
                _from_words(words, out_ptr.dtype.element_ty, ADDS),
                mask=positions < window_length,
            )
        tl.debug_barrier()


@triton.jit
def _scatter_into_window(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    target: tl.tuple,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    OUT: tl.constexpr,
    ADDS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Scatters the entries of one source row that point into the window.

    The warp loads `UNROLL` steps of 32 entries before it writes the first of them.
    """
    slot_map, first_batch, out_begin, window_start, window_length, window = target
    SCATTER_PTX: tl.constexpr = _scatter_ptx(ADDS, x_ptr.dtype.element_ty)
    begin, end = csr_row_range(csr, X, batch, row // X.block_rows)
    length = tl.minimum(end - begin, X.grid_columns) * X.block_columns
    for start in range(0, length, 32 * UNROLL):
        pending: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            entries = start + 32 * i + tl.arange(0, 32)
            slot = tl.minimum(begin + (entries >> _log2(X.block_columns)), X.capacity - 1)
            offs_m, offs_n = row % X.block_rows, entries & (X.block_columns - 1)
            index = tl.load(index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), offs_m, offs_n))
            value = tl.load(x_ptr + offsets(X, panel_index(X, batch, slot), offs_m, offs_n))
            index, is_written = wrap_index(index, OUT.columns)
            is_written &= entries < length
            if X.partial_columns:
                is_written &= csr_column(csr, X, batch, slot) * X.block_columns + offs_n < X.columns
            block_in_row = look_up_slot(slot_map, OUT, first_batch, row, index) - out_begin
            position = block_in_row * OUT.block_columns + (index & (OUT.block_columns - 1)) - window_start
            is_written &= (position >= 0) & (position < window_length)
            pending = pending + ((tl.where(is_written, window + 4 * position, -1), value),)
        for i in tl.static_range(UNROLL):
            address, value = pending[i]
            tl.inline_asm_elementwise(SCATTER_PTX, "=r,r,r", [address, _to_words(value, ADDS)], tl.int32, False, 1)


@triton.jit
def _to_words(values: tl.tensor, ADDS: tl.constexpr) -> tl.tensor:
    """Converts values to the window's 32-bit words: float32 for sums of floats, and the raw bits otherwise."""
    if ADDS and values.dtype.is_floating():
        values = values.to(tl.float32)
    return values.to(_int_dtype(values.dtype), bitcast=True).to(tl.int32)


@triton.jit
def _from_words(words: tl.tensor, DTYPE: tl.constexpr, ADDS: tl.constexpr) -> tl.tensor:
    """Converts the window's words back to `DTYPE`."""
    if ADDS and DTYPE.is_floating():
        return words.to(tl.float32, bitcast=True).to(DTYPE)
    else:
        return words.to(_int_dtype(DTYPE)).to(DTYPE, bitcast=True)


@triton.constexpr_function
def _int_dtype(dtype: tl.dtype) -> tl.dtype:
    return {8: tl.int8, 16: tl.int16, 32: tl.int32}[dtype.primitive_bitwidth]


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1
