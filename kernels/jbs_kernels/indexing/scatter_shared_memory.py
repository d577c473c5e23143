"""A scatter along rows that collects each row of the result in shared memory, and writes it once.

One program is one warp. It takes one row of the source, 32 entries at a time, and a window of `columns` stored entries
of the result's row. Lanes that point at one entry take turns in their order, so sums are those of a plain loop, and
the last value stays. Triton has no words for these steps, so they are PTX, which the interpreter cannot run.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import csr_column, csr_row_range, look_up_slot, offsets, panel_index
from jbs_kernels.indexing.gather_scatter import wrapped

_CLEAR = tl.constexpr("st.shared.v4.b32 [$1], {0, 0, 0, 0}; bar.warp.sync -1; mov.b32 $0, 0;")
_READ = tl.constexpr("ld.shared.b32 $0, [$1];")


@triton.constexpr_function
def _sending(adds: bool, dtype: tl.dtype) -> str:
    """$1 is an address, or -1 for a lane that sends nothing."""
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
def _declaration(entries: int) -> str:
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
    TERMS: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A row's `splits` programs take its windows in turn. A window is a multiple of 128 entries."""
    tl.static_assert(CONFIG.num_warps == 1)
    row = tl.program_id(0) // CONFIG.num_splits % X.rows
    first = tl.program_id(0) // (CONFIG.num_splits * X.rows) * TERMS
    out_begin, out_end = csr_row_range(out_csr, OUT, first, row // OUT.block_rows)
    length = tl.minimum(out_end - out_begin, OUT.grid_columns) * OUT.block_columns
    window = tl.inline_asm_elementwise(_declaration(CONFIG.window), "=r", [], tl.int32, False, 1)
    for number in range(tl.program_id(0) % CONFIG.num_splits, tl.cdiv(length, CONFIG.window), CONFIG.num_splits):
        origin = number * CONFIG.window
        count = tl.minimum(length - origin, CONFIG.window)
        for start in range(0, count, 128):
            tl.inline_asm_elementwise(_CLEAR, "=r,r", [window + 4 * start + 16 * tl.arange(0, 32)], tl.int32, False, 1)
        for term in range(TERMS):
            target = (slot_map, first, out_begin, origin, count, window)
            _collect(x_ptr, index_ptr, csr, first + term, row, target, X, INDEX, OUT, ADDS, CONFIG.unroll)
        for start in range(0, count, 128):
            places = start + tl.arange(0, 128)
            words = tl.inline_asm_elementwise(_READ, "=r,r", [window + 4 * places], tl.int32, False, 1)
            panel = panel_index(OUT, first, out_begin + (origin + places) // OUT.block_columns)
            at = offsets(OUT, panel, row % OUT.block_rows, (origin + places) % OUT.block_columns)
            tl.store(out_ptr + at, _from_words(words, out_ptr.dtype.element_ty, ADDS), mask=places < count)
        tl.debug_barrier()


@triton.jit
def _collect(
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
    AHEAD: tl.constexpr,
) -> None:
    """Sends the entries of one row that point into the window. The warp reads `AHEAD` steps ahead."""
    slot_map, first, out_begin, origin, count, window = target
    SEND: tl.constexpr = _sending(ADDS, x_ptr.dtype.element_ty)
    begin, end = csr_row_range(csr, X, batch, row // X.block_rows)
    length = tl.minimum(end - begin, X.grid_columns) * X.block_columns
    for start in range(0, length, 32 * AHEAD):
        parcels: tl.tuple = ()
        for ahead in tl.static_range(AHEAD):
            entries = start + 32 * ahead + tl.arange(0, 32)
            slot = tl.minimum(begin + (entries >> _log2(X.block_columns)), X.capacity - 1)
            down, across = row % X.block_rows, entries & (X.block_columns - 1)
            index = tl.load(index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), down, across))
            value = tl.load(x_ptr + offsets(X, panel_index(X, batch, slot), down, across))
            index, is_sent = wrapped(index, OUT.columns)
            is_sent &= entries < length
            if X.partial_columns:
                is_sent &= csr_column(csr, X, batch, slot) * X.block_columns + across < X.columns
            block = look_up_slot(slot_map, OUT, first, row, index) - out_begin
            place = block * OUT.block_columns + (index & (OUT.block_columns - 1)) - origin
            is_sent &= (place >= 0) & (place < count)
            parcels = parcels + ((tl.where(is_sent, window + 4 * place, -1), value),)
        for ahead in tl.static_range(AHEAD):
            address, value = parcels[ahead]
            tl.inline_asm_elementwise(SEND, "=r,r,r", [address, _to_words(value, ADDS)], tl.int32, False, 1)


@triton.jit
def _to_words(values: tl.tensor, ADDS: tl.constexpr) -> tl.tensor:
    """The window holds sums of floats as float32, and everything else as its bits."""
    if ADDS and values.dtype.is_floating():
        values = values.to(tl.float32)
    return values.to(_bits(values.dtype), bitcast=True).to(tl.int32)


@triton.jit
def _from_words(words: tl.tensor, DTYPE: tl.constexpr, ADDS: tl.constexpr) -> tl.tensor:
    if ADDS and DTYPE.is_floating():
        return words.to(tl.float32, bitcast=True).to(DTYPE)
    else:
        return words.to(_bits(DTYPE)).to(DTYPE, bitcast=True)


@triton.constexpr_function
def _bits(dtype: tl.dtype) -> tl.dtype:
    return {8: tl.int8, 16: tl.int16, 32: tl.int32}[dtype.primitive_bitwidth]


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1
