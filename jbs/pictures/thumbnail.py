"""The thumbnail that Jupyter shows for a Layout or a BlockSparse. It reads only the layout, and needs no Matplotlib."""

import base64
import html
import itertools
import math
from typing import Any

import jax
import numpy as np

from jbs.base import checks
from jbs.pictures.block_counts import COLOURS, EMPTY_COLOUR, FULL, BlockCounts, of_layout
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Layout

_CELLS, _PIXELS, _SHADES, _MOST_MATRICES = 64, 128, 6, 4


def card(x: Layout | BlockSparse) -> str | None:
    """HTML, or None for the plain `repr` if `x` is traced, deleted or a pytree of something else."""
    if not all(map(_has_values, jax.tree.leaves(x, is_leaf=lambda leaf: leaf is None))):
        return None
    try:
        layout = jax.device_get(checked("x", x).layout if isinstance(x, BlockSparse) else checked_layout("x", x))
    except (IndexError, ValueError):
        return None
    indices = itertools.islice(np.ndindex(layout.batch_shape), _MOST_MATRICES)
    images = "".join(_image(of_layout(layout, index, _CELLS)) for index in indices)
    lines = "".join(f"<br>{html.escape(line)}" for line in _summary_lines(x, layout))
    return (
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;align-items:center">{images}'
        f"<div><b>{type(x).__name__}</b>{lines}</div></div>"
    )


def _has_values(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not checks.is_traced(leaf) and not leaf.is_deleted() and leaf.is_fully_addressable
    return isinstance(leaf, np.ndarray)


def _summary_lines(x: Layout | BlockSparse, layout: Layout) -> list[str]:
    is_array, matrices = isinstance(x, BlockSparse), math.prod(layout.batch_shape)
    batch, dtype = (x.shape[:-2], x.dtype) if isinstance(x, BlockSparse) else (layout.batch_shape, np.dtype("float32"))
    kind = "static" if layout.is_static else f"dynamic, with capacity {layout.capacity:,}"
    lines = [
        f"shape {' x '.join(f'{size:,}' for size in batch + layout.shape)}{f', {dtype}' if is_array else ''}",
        f"block {layout.block[0]} x {layout.block[1]}, {kind}",
    ]
    if matrices:
        shares, counts = _range(100 * layout.density, "{:.3g}%"), _range(layout.nnz, "{:,}")
        lines.append(f"density {shares}: {counts} of {math.prod(layout.grid):,} blocks")
    each = math.prod(batch) * dtype.itemsize
    dense = each * math.prod(layout.shape)
    size = each * layout.capacity * math.prod(layout.block) + sum(table.nbytes for table in layout.tables)
    saving = f"and saves {_bytes(dense - size)} of" if size <= dense else f"or {_bytes(size - dense)} more than"
    lines.append(f"takes {_bytes(size)}, {saving} the dense {_bytes(dense)}{'' if is_array else ' in float32'}")
    if matrices > _MOST_MATRICES:
        lines.append(f"the first {_MOST_MATRICES} of {matrices:,} patterns are shown")
    if layout.overflowed.any():
        lines.append("overflowed: it has lost blocks, and gives NaN")
    return lines


def _range(values: np.ndarray, form: str) -> str:
    """The least and the greatest, or the one value that all have."""
    return " to ".join(map(form.format, np.unique([values.min(), values.max()])))


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:,.1f} {'KMGTPE'[power - 1]}iB" if power else f"{count} bytes"


def _image(block_counts: BlockCounts) -> str:
    """An SVG with one path for each shade, inside an `img`, which viewers of notebooks do not strip."""
    shades = np.ceil(block_counts.strength * _SHADES).astype(int)
    paths = "".join(
        f'<path opacity="{shade / _SHADES:.2f}" d="{_runs(shades == shade)}"/>' for shade in np.unique(shades) if shade
    )
    height, width = (
        size / (block * cell)
        for size, block, cell in zip(block_counts.shape, block_counts.block, block_counts.cell, strict=True)
    )
    tall, wide = (max(_PIXELS * size // max(*block_counts.shape, 1), _PIXELS // 8) for size in block_counts.shape)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{wide}" height="{tall}" viewBox="0 0 {width:g} {height:g}" '
        f'preserveAspectRatio="none" shape-rendering="crispEdges" fill="{COLOURS[FULL]}">'
        f'<rect width="100%" height="100%" fill="{EMPTY_COLOUR}"/>{paths}</svg>'
    )
    return f'<img alt="stored blocks" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'


def _runs(cells: np.ndarray) -> str:
    """A rectangle for each run of cells along a row."""
    rows, edges = np.nonzero(np.diff(cells, prepend=False, append=False))
    runs = zip(rows[::2], edges[::2], edges[1::2], strict=True)
    return "".join(f"M{left} {row}H{right}v1H{left}z" for row, left, right in runs)
