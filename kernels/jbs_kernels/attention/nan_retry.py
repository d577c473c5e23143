"""Does again, with care, the lines in which a Hopper kernel met NaN. `walk` says why.

That kernel cannot go back, since its loads run ahead of it. It sets `tickets[1]`, and `tickets[2 + n]` for line `n`.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import sum_line
from jbs_kernels.attention.forward import attend_line
from jbs_kernels.attention.specs import Inputs


@triton.jit
def attention_nan_retry_kernel(
    given: tl.tuple,
    tickets_ptr: tl.tensor,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if tl.load(tickets_ptr + 1) != 0:
        for ticket in range(tl.program_id(0), CALL.schedule.matrices * CALL.schedule.lines, tl.num_programs(0)):
            if tl.load(tickets_ptr + 2 + ticket) != 0:
                if CALL.g is None:
                    attend_line(ticket, Inputs(*given), results, CALL, CONFIG, True)
                else:
                    sum_line(ticket, Inputs(*given), results, CALL, CONFIG, True)
