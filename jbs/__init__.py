"""Fast block-sparse operations for JAX."""

from jbs import layouts, masks
from jbs.array import BlockSparse
from jbs.backends import current_backend, use_backend
from jbs.backends.inspection import kernels_used
from jbs.layout import Layout
from jbs.ops.attention import attention
from jbs.ops.convert import from_dense, to_dense, to_sparse, transpose
from jbs.ops.elementwise import exp
from jbs.ops.matmul import matmul
from jbs.ops.softmax import softmax
from jbs.relative import Relative

__version__ = "0.1.0"

__all__ = [
    "BlockSparse",
    "Layout",
    "Relative",
    "attention",
    "current_backend",
    "exp",
    "from_dense",
    "kernels_used",
    "layouts",
    "masks",
    "matmul",
    "softmax",
    "to_dense",
    "to_sparse",
    "transpose",
    "use_backend",
]
