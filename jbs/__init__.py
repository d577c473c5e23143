"""Fast block-sparse operations for JAX."""

import importlib
from types import ModuleType

from jbs import embedding, layouts, masks, mx4
from jbs.base.version import __version__ as __version__
from jbs.core.backends import current_backend, use_backend
from jbs.core.inspection import kernels_used
from jbs.embedding.lookups import embedding_bag
from jbs.io import from_scipy, load, migrate_checkpoint, save, to_scipy
from jbs.launch.patches import linker as _linker
from jbs.ops.attention.api import attention
from jbs.ops.attention.merge import merge_attention
from jbs.ops.attention.paged.api import append_to_pages, paged_attention
from jbs.ops.attention.relative import Relative
from jbs.ops.attention.ring.api import ring_attention, zigzag
from jbs.ops.attention.selected.api import selected_attention, top_keys
from jbs.ops.convert.api import from_dense, to_dense, to_sparse, transpose
from jbs.ops.coordinates.api import from_coordinates, from_jax, to_jax
from jbs.ops.elementwise.api import block_norms, exp
from jbs.ops.indexing.api import gather, scatter
from jbs.ops.logits.api import entropy_from_logits, log_probs_and_entropy, selective_log_softmax
from jbs.ops.matmul.api import matmul
from jbs.ops.moe.api import moe
from jbs.ops.operators import OPERATORS as _OPERATORS
from jbs.ops.output_layer.api import linear_cross_entropy, linear_log_probs
from jbs.ops.ragged_dot.api import ragged_dot
from jbs.ops.rearrange.api import merge, relayout, repeat, split, tile
from jbs.ops.rowwise.api import (
    add_stored,
    broadcast_add,
    broadcast_sub,
    map_rows,
    row_add,
    row_max,
    row_sub,
    row_sum,
    softmax,
)
from jbs.pictures.figure import plot
from jbs.pictures.thumbnail import card as _card
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout

# The data types lie below the operations and the pictures, so the methods that need those are attached from here.
BlockSparse._operators = _OPERATORS
BlockSparse._repr_html_ = Layout._repr_html_ = _card
_linker.install()

__all__ = [
    "BlockSparse",
    "Layout",
    "Relative",
    "add_stored",
    "append_to_pages",
    "attention",
    "block_norms",
    "broadcast_add",
    "broadcast_sub",
    "current_backend",
    "embedding",
    "embedding_bag",
    "entropy_from_logits",
    "exp",
    "from_coordinates",
    "from_dense",
    "from_jax",
    "from_scipy",
    "gather",
    "kernels_used",
    "layouts",
    "linear_cross_entropy",
    "linear_log_probs",
    "load",
    "log_probs_and_entropy",
    "map_rows",
    "masks",
    "matmul",
    "merge",
    "merge_attention",
    "migrate_checkpoint",
    "moe",
    "mx4",
    "paged_attention",
    "plot",
    "ragged_dot",
    "relayout",
    "repeat",
    "ring_attention",
    "row_add",
    "row_max",
    "row_sub",
    "row_sum",
    "save",
    "scatter",
    "selected_attention",
    "selective_log_softmax",
    "softmax",
    "split",
    "tile",
    "to_dense",
    "to_jax",
    "to_scipy",
    "to_sparse",
    "top_keys",
    "transpose",
    "use_backend",
    "zigzag",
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
