"""The triton backend: Hopper's own kernels where they serve, and the portable kernels for everything else."""

from jbs.backends.gpu import (
    combine,
    dense_sums,
    dequantize,
    gather,
    logit_gradient,
    logit_moments,
    look_up,
    move,
    quantize,
    reduce_rows,
    scatter,
    softmax,
    softmax_gradient,
    sparse_sums,
    step,
    to_dense,
    to_sparse,
    transpose,
    weight_gradient,
)
from jbs.backends.hopper.attention import attend, attention_gradients
from jbs.backends.hopper.products import linear, matmul
from jbs.backends.hopper.ragged import ragged_product, ragged_sums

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
