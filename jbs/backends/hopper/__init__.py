"""The triton backend: Hopper's own kernels where they serve, and the portable kernels for everything else."""

from jbs.backends.gpu import (
    combine,
    gather,
    logit_gradient,
    logit_moments,
    move,
    reduce_rows,
    scatter,
    softmax,
    softmax_gradient,
    to_dense,
    to_sparse,
    transpose,
)
from jbs.backends.hopper.attention import attend, attention_gradients
from jbs.backends.hopper.products import matmul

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
