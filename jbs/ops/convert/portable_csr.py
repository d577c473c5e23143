"""Conversions of small blocks. They are plain JAX, with a kernel for the one sum, so that its order is fixed."""

import functools

from jbs.ops.common import csr
from jbs.ops.convert import xla

to_sparse, transpose = xla.to_sparse, xla.transpose
to_dense = functools.partial(xla.to_dense, segment_sum=csr.segment_sum)
