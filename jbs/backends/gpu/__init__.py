"""The routines as Triton kernels that any GPU since Ampere runs: the portable and interpret backends."""

from jbs.backends.gpu.attention import attend, attention_gradients
from jbs.backends.gpu.convert import to_dense, to_sparse, transpose
from jbs.backends.gpu.products import matmul
from jbs.backends.gpu.rows import softmax, softmax_gradient

__all__ = [
    "attend",
    "attention_gradients",
    "matmul",
    "softmax",
    "softmax_gradient",
    "to_dense",
    "to_sparse",
    "transpose",
]
