"""Allocates the work counter and the output buffers of a persistent Hopper kernel.

A TMA descriptor can only wrap an array that already exists, so the outputs must come from an earlier launch.
"""

import triton
import triton.language as tl


@triton.jit
def allocate_kernel(
    anchors: tl.tuple,
    work_counter_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    third_ptr: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Zeroes the work counter and the flags that follow it, and leaves the other buffers uninitialised.

    `anchors` are the inputs of the persistent kernel. They are never read, but depending on them keeps XLA from running
    this kernel early and from merging the calls of two layers into one.
    """
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(work_counter_ptr + offsets, 0, mask=offsets < LENGTH)
