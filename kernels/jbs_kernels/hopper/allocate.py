"""Provides the buffers that a Hopper kernel writes through TMA descriptors, which can only wrap existing arrays."""

import triton
import triton.language as tl


@triton.jit
def allocate_kernel(
    anchors: tl.tuple,
    tickets_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Clears the tickets and writes nothing else.

    It takes the kernel's inputs as `anchors`, so that XLA neither calls it early nor merges two layers' calls.
    """
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(tickets_ptr + places, 0, mask=places < LENGTH)
