"""Fast block-sparse operations for JAX."""

import importlib
from types import ModuleType

from jbs import embedding, layouts, masks, mx4
from jbs.array import BlockSparse
from jbs.backends import current_backend, use_backend
from jbs.backends.inspection import kernels_used
from jbs.embedding.lookups import embedding_bag
from jbs.io import from_scipy, load, migrate_checkpoint, save, to_scipy
from jbs.layout import Layout
from jbs.ops.attention import attention
from jbs.ops.broadcast import add_stored, broadcast_add, broadcast_sub, row_add, row_sub
from jbs.ops.convert import from_dense, to_dense, to_sparse, transpose
from jbs.ops.elementwise import exp
from jbs.ops.indexing import gather, scatter
from jbs.ops.logits import entropy_from_logits, log_probs_and_entropy, selective_log_softmax
from jbs.ops.matmul import matmul
from jbs.ops.norms import block_norms
from jbs.ops.ragged import ragged_dot
from jbs.ops.rearrange import merge, relayout, repeat, split, tile
from jbs.ops.rows import map_rows, row_max, row_sum
from jbs.ops.softmax import softmax
from jbs.pictures.figure import plot
from jbs.relative import Relative

__version__ = "0.1.0"

__all__ = [
    "BlockSparse",
    "Layout",
    "Relative",
    "add_stored",
    "attention",
    "block_norms",
    "broadcast_add",
    "broadcast_sub",
    "current_backend",
    "embedding",
    "embedding_bag",
    "entropy_from_logits",
    "exp",
    "from_dense",
    "from_scipy",
    "gather",
    "kernels_used",
    "layouts",
    "load",
    "log_probs_and_entropy",
    "map_rows",
    "masks",
    "matmul",
    "merge",
    "migrate_checkpoint",
    "mx4",
    "plot",
    "ragged_dot",
    "relayout",
    "repeat",
    "row_add",
    "row_max",
    "row_sub",
    "row_sum",
    "save",
    "scatter",
    "selective_log_softmax",
    "softmax",
    "split",
    "tile",
    "to_dense",
    "to_scipy",
    "to_sparse",
    "transpose",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `jbs.nn`, and with it Flax, on first use. It stays out of `__all__`, so that `import *` needs no Flax."""
    if name == "nn":
        try:
            return importlib.import_module("jbs.nn")
        except ModuleNotFoundError as error:
            error.add_note("jbs.nn needs Flax, from jbs's flax extra: pip install flax")
            raise
    raise AttributeError(f"module 'jbs' has no attribute {name!r}")
