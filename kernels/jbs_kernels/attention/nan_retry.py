"""The NaN retry for Hopper: recomputes, on the portable safe path, the tile rows whose results had NaN.

`main_loop` says why NaN can appear. A Hopper kernel cannot repeat a tile row itself, because its producer warp has
already moved on. It sets flags in `counters` instead: entry 0 is the work counter, entry 1 says that some tile row had
NaN, and entry `2 + n` says that the `n`th in the order of work did.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import backward_tile_row
from jbs_kernels.attention.forward import forward_tile_row
from jbs_kernels.attention.main_loop import TileRow, tile_row_of
from jbs_kernels.attention.specs import Inputs


@triton.jit
def attention_nan_retry_kernel(
    raw_inputs: tl.tuple,
    counters_ptr: tl.tensor,
    results: tl.tuple,
    CALL: tl.constexpr,
    FLAGGED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Overwrites the flagged tile rows of `results`. If there are none, each program exits after one load.

    `FLAGGED` is the config of the kernel that set the flags. A row is redone `CONFIG.block_m` tokens at a time.
    """
    inputs = Inputs(*raw_inputs)
    if tl.load(counters_ptr + 1) != 0:
        for index in range(tl.program_id(0), CALL.schedule.matrices * CALL.schedule.tile_rows, tl.num_programs(0)):
            if tl.load(counters_ptr + 2 + index) != 0:
                whole = tile_row_of(index, inputs, CALL, FLAGGED)
                for first in range(0, FLAGGED.block_m, CONFIG.block_m):
                    part = TileRow(
                        whole.matrix, whole.batch_head, whole.index, whole.start + first, whole.split, whole.loop_range
                    )
                    if CALL.dout is None:
                        forward_tile_row(part, inputs, results, CALL, CONFIG, True)
                    else:
                        backward_tile_row(part, inputs, results, CALL, CONFIG, True)
