"""The routines as Triton kernels that any GPU since Ampere runs: the portable and interpret backends."""

from jbs.backends.gpu.attention import attend, attention_gradients
from jbs.backends.gpu.combine import combine
from jbs.backends.gpu.convert import to_dense, to_sparse, transpose
from jbs.backends.gpu.fibres import scatter
from jbs.backends.gpu.indexing import gather
from jbs.backends.gpu.logits import logit_gradient, logit_moments
from jbs.backends.gpu.move import move
from jbs.backends.gpu.products import matmul
from jbs.backends.gpu.rows import reduce_rows, softmax, softmax_gradient

__all__ = [
    "attend",
    "attention_gradients",
    "combine",
    "gather",
    "logit_gradient",
    "logit_moments",
    "matmul",
    "move",
    "reduce_rows",
    "scatter",
    "softmax",
    "softmax_gradient",
    "to_dense",
    "to_sparse",
    "transpose",
]
