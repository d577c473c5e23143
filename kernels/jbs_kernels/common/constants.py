"""Numbers that several families of kernels use."""

import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
