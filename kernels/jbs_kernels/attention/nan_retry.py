"""The NaN retry for Hopper: recomputes, on the portable safe path, the tile rows whose results had NaN.

`main_loop` says why NaN can appear. A Hopper kernel cannot repeat a tile row itself, because its producer warp has
already moved on. It sets flags in `counters` instead: entry 0 is the work counter, entry 1 says that some tile row had
NaN, and entry `2 + n` says that the one with work index `n` did.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import backward_tile_row
from jbs_kernels.attention.forward import forward_tile_row
from jbs_kernels.attention.specs import Inputs


@triton.jit
def attention_nan_retry_kernel(
    raw_inputs: tl.tuple,
    counters_ptr: tl.tensor,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Overwrites the flagged tile rows of `results`. If there are none, each program exits after one load."""
    if tl.load(counters_ptr + 1) != 0:
        for work_index in range(tl.program_id(0), CALL.schedule.matrices * CALL.schedule.tile_rows, tl.num_programs(0)):
            if tl.load(counters_ptr + 2 + work_index) != 0:
                if CALL.dout is None:
                    forward_tile_row(work_index, Inputs(*raw_inputs), results, CALL, CONFIG, True)
                else:
                    backward_tile_row(work_index, Inputs(*raw_inputs), results, CALL, CONFIG, True)
