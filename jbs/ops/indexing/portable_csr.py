"""Gather and scatter of small blocks. They are plain JAX, with a kernel for the sums, so that their order is fixed."""

import functools

from jbs.ops.common import csr
from jbs.ops.indexing import xla

gather = xla.gather
scatter = functools.partial(xla.scatter, segment_sum=csr.segment_sum)
