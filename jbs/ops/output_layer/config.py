"""The sizes of the chunks in which the output layer works."""

from typing import Any

import jax.numpy as jnp

# The most bytes in one chunk of the logits or of their gradient, unless a least size below needs more.
CHUNK_BYTES = 2**29
# Each chunk of rows reads and writes the weight's whole float32 gradient, which this many rows of arithmetic hide.
LEAST_ROWS = 2048
# The rows in a chunk whose logits are reduced at once, and never stored.
STATISTICS_ROWS = 8192
# The most rows in a chunk of the vocabulary. With more, it would have too few classes for efficient GEMMs.
MOST_ROWS = 16384
# The most chunks that are launched together, before the host waits to learn whether any rows are left.
CHUNKS_PER_ROUND = 16
# Chunks are whole multiples of this, which is the longest side of a GEMM's tile.
TILE = 256


def round_up(size: Any, step: int) -> Any:
    return -(-size // step) * step


def rows_per_chunk(rows: int, classes: int, dtype: Any) -> int:
    return min(max(CHUNK_BYTES // (classes * jnp.dtype(dtype).itemsize) // TILE * TILE, LEAST_ROWS), rows)


def chunk_of_classes(rows: int, classes: int, dtype: Any) -> tuple[int, int]:
    """The rows and the classes in a chunk. Chunks are as even as whole tiles allow."""
    height = _evened(rows, MOST_ROWS)
    return height, _evened(classes, max(CHUNK_BYTES // (height * jnp.dtype(dtype).itemsize) // TILE, 1) * TILE)


def _evened(size: int, most: int) -> int:
    return min(round_up(-(-size // -(-size // most)), TILE), size)
