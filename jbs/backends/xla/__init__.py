"""The routines in plain JAX, for any platform. Time and memory follow the stored blocks."""

from jbs.backends.xla.attention import attend, attention_gradients
from jbs.backends.xla.combine import combine
from jbs.backends.xla.convert import to_dense, to_sparse, transpose
from jbs.backends.xla.embedding import look_up, weight_gradient
from jbs.backends.xla.indexing import gather, scatter
from jbs.backends.xla.logits import logit_gradient, logit_moments
from jbs.backends.xla.move import move
from jbs.backends.xla.mx4 import dequantize, quantize
from jbs.backends.xla.products import linear, matmul
from jbs.backends.xla.ragged import ragged_product, ragged_sums
from jbs.backends.xla.rows import reduce_rows, softmax, softmax_gradient
from jbs.backends.xla.updates import dense_sums, sparse_sums, step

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
