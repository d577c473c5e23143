"""A deterministic scatter along rows, which collects a window of a result row at a time and stores it once.

A warp streams the source row past the window, 32 entries at a time. Lanes that hit the same entry write in lane order,
so sums match those of a serial loop, and without sums the last value wins.

A short row's window is in shared memory, and its program is one warp. A long row's is scratch in global memory, which
stays in the L2 cache because there are few programs. Each then has several warps, which load at the same time but take
turns to write. Triton cannot express these steps, so they are inline PTX, which the interpreter cannot run.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import csr_column, csr_row_range, look_up_slot, offsets, panel_index
from jbs_kernels.indexing.gather_scatter import wrap_index

_CLEAR = tl.constexpr("st.shared.v4.b32 [$1], {0, 0, 0, 0}; bar.warp.sync -1; mov.b32 $0, 0;")
_READ = tl.constexpr("ld.shared.b32 $0, [$1];")
_WARP_MAX = tl.constexpr("redux.sync.max.s32 $0, $1, -1;")
# Warp w waits for its turn at the named barrier w + 1. Both do nothing for the barrier 0, which is Triton's own.
_WAIT_FOR_TURN = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $1, 0; @p bar.sync $1, 64; mov.b32 $0, 0; }")
_PASS_TURN = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $1, 0; @p bar.arrive $1, 64; mov.b32 $0, 0; }")
# `match.any` finds the lanes that have the same position. These count the lower ones, and the higher ones.
_PEERS = "{{ .reg .b32 a, b; match.any.sync.b32 a, $1, -1; mov.u32 b, %lanemask_{}; and.b32 a, a, b; popc.b32 $0, a; }}"
_EARLIER_PEERS, _LATER_PEERS = tl.constexpr(_PEERS.format("lt")), tl.constexpr(_PEERS.format("gt"))


@triton.constexpr_function
def _write_ptx(adds: bool, dtype: tl.dtype, is_shared: bool) -> str:
    """The PTX in which each lane adds or stores the value $2 at the address $1, in the order of the lanes' ranks $3.

    A lane of rank -1 writes nothing, and $4 is the highest rank. Without sums, the only other rank is 0.
    """
    if not adds:
        store = f"@p st.{'shared' if is_shared else 'relaxed.gpu.global'}.b32 [$1], $2;"
        return f"{{ .reg .pred p; setp.eq.s32 p, $3, 0; {store} bar.warp.sync -1; mov.b32 $0, 0; }}"
    kind = "f32" if dtype.is_floating() else "s32"
    in_shared = f"@p ld.shared.b32 sum, [$1]; add.{kind} sum, sum, $2; @p st.shared.b32 [$1], sum;"
    add = in_shared if is_shared else f"@p red.relaxed.gpu.global.add.{kind} [$1], $2;"
    return f"""{{
        .reg .b32 rank, sum; .reg .pred p;
        mov.b32 rank, 0; mov.b32 sum, 0;
        setp.eq.s32 p, $3, 0; {add} bar.warp.sync -1;
        setp.le.s32 p, $4, 0; @p bra.uni DONE;
        AGAIN:
        add.s32 rank, rank, 1; setp.eq.s32 p, $3, rank; {add} bar.warp.sync -1;
        setp.lt.s32 p, rank, $4; @p bra.uni AGAIN;
        DONE:
        mov.b32 $0, 0;
    }}"""


@triton.constexpr_function
def _window_ptx(entries: int) -> str:
    """The PTX that declares a window of 32-bit `entries` in shared memory, and returns its address."""
    return f"{{ .shared .align 16 .b32 window[{entries}]; mov.u32 $0, window; }}"


@triton.jit
def scatter_window_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    csr: tl.tuple,
    out_csr: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    OUT: tl.constexpr,
    WORK: tl.constexpr,
    SUMMED: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters rows, a window at a time: zeroes the window, scatters into it, and stores it in the result.

    A row's windows are dealt round-robin to its `num_splits` work items, of which there are `WORK` in all. A window is
    a multiple of `STEP` entries.
    """
    STEP: tl.constexpr = 128 * CONFIG.num_warps
    if CONFIG.is_shared:
        tl.static_assert(CONFIG.num_warps == 1)
        window = tl.inline_asm_elementwise(_window_ptx(CONFIG.window), "=r", [], tl.int32, False, 1)
    else:
        window = scratch_ptr + tl.program_id(0) * CONFIG.window
    for work in range(tl.program_id(0), WORK, tl.num_programs(0)):
        row = work // CONFIG.num_splits % X.rows
        first_batch = work // (CONFIG.num_splits * X.rows) * SUMMED
        out_begin, out_end = csr_row_range(out_csr, OUT, first_batch, row // OUT.block_rows)
        length = tl.minimum(out_end - out_begin, OUT.grid_columns) * OUT.block_columns
        for window_index in range(work % CONFIG.num_splits, tl.cdiv(length, CONFIG.window), CONFIG.num_splits):
            window_start = window_index * CONFIG.window
            window_length = tl.minimum(length - window_start, CONFIG.window)
            for start in range(0, window_length, STEP):
                if CONFIG.is_shared:
                    addresses = window + 4 * start + 16 * tl.arange(0, 32)
                    tl.inline_asm_elementwise(_CLEAR, "=r,r", [addresses], tl.int32, False, 1)
                else:
                    tl.store(window + start + tl.arange(0, STEP), 0)
            tl.debug_barrier()
            for summand in range(SUMMED):
                target = (slot_map, first_batch, out_begin, window_start, window_length, window)
                _scatter_into_window(
                    x_ptr, index_ptr, csr, first_batch + summand, row, target, X, INDEX, OUT, ADDS, CONFIG
                )
                tl.debug_barrier()
            for start in tl.range(0, window_length, STEP, loop_unroll_factor=CONFIG.num_warps):
                positions = start + tl.arange(0, STEP)
                if CONFIG.is_shared:
                    words = tl.inline_asm_elementwise(_READ, "=r,r", [window + 4 * positions], tl.int32, False, 1)
                else:
                    words = tl.load(window + positions, cache_modifier=".cg")  # The sums are made past the L1 cache.
                panel = panel_index(OUT, first_batch, out_begin + (window_start + positions) // OUT.block_columns)
                out_offsets = offsets(OUT, panel, row % OUT.block_rows, (window_start + positions) % OUT.block_columns)
                values = _from_words(words, out_ptr.dtype.element_ty, ADDS)
                tl.store(out_ptr + out_offsets, values, mask=positions < window_length)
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
    CONFIG: tl.constexpr,
) -> None:
    """Scatters the entries of one source row that point into the window.

    A warp loads `unroll` steps of 32 entries, and writes them in its turn. The turn goes round the warps in a ring.
    """
    slot_map, first_batch, out_begin, window_start, window_length, window = target
    WARPS: tl.constexpr = CONFIG.num_warps
    UNROLL: tl.constexpr = CONFIG.unroll
    WRITE_PTX: tl.constexpr = _write_ptx(ADDS, x_ptr.dtype.element_ty, CONFIG.is_shared)
    OPERANDS: tl.constexpr = "=r,r,r,r,r" if CONFIG.is_shared else "=r,l,r,r,r"
    warp, lane = tl.arange(0, 32 * WARPS) // 32, tl.arange(0, 32 * WARPS) % 32
    begin, end = csr_row_range(csr, X, batch, row // X.block_rows)
    length = tl.minimum(end - begin, X.grid_columns) * X.block_columns
    _use_barrier(_PASS_TURN, tl.where(warp == WARPS - 1, 1, 0), WARPS)
    for start in range(0, length, 32 * UNROLL * WARPS):
        pending: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            entries = start + 32 * (warp * UNROLL + i) + lane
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
            pending = pending + ((tl.where(is_written, position, -1), value),)
        writes: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            position, value = pending[i]
            rank = _rank(position, ADDS)
            last = tl.inline_asm_elementwise(_WARP_MAX, "=r,r", [rank], tl.int32, False, 1) if ADDS else rank
            address = window + position * (4 if CONFIG.is_shared else 1)
            writes = writes + ((address, _to_words(value, ADDS), rank, last),)
        _use_barrier(_WAIT_FOR_TURN, warp + 1, WARPS)
        for i in tl.static_range(UNROLL):
            tl.inline_asm_elementwise(WRITE_PTX, OPERANDS, writes[i], tl.int32, False, 1)
        _use_barrier(_PASS_TURN, (warp + 1) % WARPS + 1, WARPS)
    _use_barrier(_WAIT_FOR_TURN, tl.where(warp == 0, 1, 0), WARPS)


@triton.jit
def _use_barrier(PTX: tl.constexpr, barrier: tl.tensor, WARPS: tl.constexpr) -> None:
    if WARPS > 1:
        tl.inline_asm_elementwise(PTX, "=r,r", [barrier], tl.int32, False, 1)


@triton.jit
def _rank(position: tl.tensor, ADDS: tl.constexpr) -> tl.tensor:
    """When each lane writes, among those that have its position, or -1 for never. Only the last of them stores."""
    if ADDS:
        rank = tl.inline_asm_elementwise(_EARLIER_PEERS, "=r,r", [position], tl.int32, False, 1)
    else:
        rank = tl.where(tl.inline_asm_elementwise(_LATER_PEERS, "=r,r", [position], tl.int32, False, 1) > 0, -1, 0)
    return tl.where(position >= 0, rank, -1)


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
