"""The routines as Triton kernels that any GPU since Ampere runs: the portable and interpret backends."""

from jbs.backends.gpu.attention import attend, attention_gradients
from jbs.backends.gpu.combine import combine
from jbs.backends.gpu.convert import to_dense, to_sparse, transpose
from jbs.backends.gpu.embedding import look_up, weight_gradient
from jbs.backends.gpu.fibres import scatter
from jbs.backends.gpu.indexing import gather
from jbs.backends.gpu.logits import logit_gradient, logit_moments
from jbs.backends.gpu.move import move
from jbs.backends.gpu.mx4 import dequantize, quantize
from jbs.backends.gpu.products import linear, matmul
from jbs.backends.gpu.ragged import ragged_product, ragged_sums
from jbs.backends.gpu.rows import reduce_rows, softmax, softmax_gradient
from jbs.backends.gpu.updates import dense_sums, sparse_sums, step

__all__ = [
    "attend",
    "attention_gradients",
    "combine",
    "dense_sums",
    "dequantize",
    "gather",
    "linear",
    "logit_gradient",
    "logit_moments",
    "look_up",
    "matmul",
    "move",
    "quantize",
    "ragged_product",
    "ragged_sums",
    "reduce_rows",
    "scatter",
    "softmax",
    "softmax_gradient",
    "sparse_sums",
    "step",
    "to_dense",
    "to_sparse",
    "transpose",
    "weight_gradient",
]
