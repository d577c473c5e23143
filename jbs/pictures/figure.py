"""`plot`: draws a sparsity pattern as a Matplotlib figure. Matplotlib is imported by the first call."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.io.host import require_concrete
from jbs.masks.mask import Mask, as_mask, lower
from jbs.masks.rule import Rule
from jbs.pictures import counting
from jbs.pictures.block_counts import COLOURS, EMPTY_COLOUR, FULL, PARTIAL, BlockCounts
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Block, Layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDE = 4  # the most panels in a row, or in a column
_MOST_RULED = 64  # blocks along a side that still get lines between them


def plot(
    x: BlockSparse | Layout | Mask | ArrayLike,
    *,
    shape: Pair | None = None,
    ax: Axes | None = None,
    block: Block | None = None,
    q_offset: ArrayLike = 0,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    batch: Shape | None = None,
    heads: int | None = None,
) -> Any:
    """Draws which blocks are empty, partial and full, on axes in elements. It needs the `plot` extra.

    A mask's block is partial if only some of its entries are seen, and a BlockSparse's if it is stored but holds
    a zero. Batches and heads make a grid of at most 4 x 4 panels.

    Args:
        x: A BlockSparse, a Layout, a mask or a boolean array.
        shape: `(T, S)`, which a mask needs.
        ax: Where to draw. A batch divides it into panels. By default, a new figure.
        block: For a mask, the size of the blocks. By default from 16 to 128, by the mask's size and its layouts.
        q_offset: For a mask, as in `attention`.
        q_positions: For a mask, as in `attention`.
        kv_positions: For a mask, as in `attention`.
        batch: The batch shape, which a `from_mod` mask that uses `b` needs.
        heads: The number of heads, which a `from_mod` mask that uses `h` needs.

    Returns:
        The Matplotlib Axes or, for several matrices, a flat array with the Axes of each one that is drawn.

    Example:
        >>> ax = jbs.plot(jbs.masks.window(40), shape=(128, 128), block=16)
        >>> [label.get_text() for label in ax.get_legend().get_texts()]
        ['7 full', '19 partial', '38 empty']
    """
    try:
        from matplotlib import axes, pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("jbs.plot needs Matplotlib: pip install matplotlib", name=error.name) from error
    if ax is not None and not isinstance(ax, axes.Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got {type(ax).__name__}; a batch divides it into panels")
    require_concrete("plot", "x", (x.sources() if isinstance(x, Mask) else x, q_offset, q_positions, kv_positions))
    with checks.keeping_concrete():
        count_blocks, batch = _block_counter(x, shape, block, q_offset, q_positions, kv_positions, batch, heads)
        indices, columns = _matrices_to_draw(batch)
        all_counts = [count_blocks(index) for index in indices]
    labels = ("row", "column") if isinstance(x, BlockSparse | Layout) else ("query", "key")
    rows, aspect = -(-len(indices) // columns), _aspect(all_counts[0].shape)
    if ax is None:
        side = 4.0 if len(indices) == 1 else 2.2
        size = columns * side * min(1 / aspect, 1.5) + 1, rows * (side * min(aspect * 1.5, 1) + 0.3) + 1
        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    if len(indices) == 1:
        _draw(ax, all_counts[0], labels, "")
        _add_legend(ax, all_counts, "")
        return ax
    panels = _make_panels(ax, rows, columns, len(indices))
    for number, (panel, index, block_counts) in enumerate(zip(panels, indices, all_counts, strict=True)):
        _draw(panel, block_counts, labels, str(list(index)))
        panel.tick_params(labelleft=number % columns == 0, labelbottom=number + columns >= len(indices), labelsize=8)
        panel.yaxis.label.set_visible(number % columns == 0)
        panel.xaxis.label.set_visible(number + columns >= len(indices))
    _add_legend(ax, all_counts, f", in {len(indices)} of {math.prod(batch):,} matrices")
    return panels


def _block_counter(
    x: Any, shape: Any, block: Any, q_offset: Any, *placement: Any
) -> tuple[counting.BlockCounter, Shape]:
    """Checks the arguments. Returns a function that counts the blocks of one matrix, and the batch shape.

    `placement` holds the arguments of `lower` that follow `q_offset`.
    """
    if isinstance(x, BlockSparse | Layout):
        layout = checked("x", x).layout if isinstance(x, BlockSparse) else checked_layout("x", x)
        if shape is not None and checks.matrix_shape(shape) != layout.shape:
            raise ValueError(f"shape is {shape}, but x has matrices of {layout.shape}; only a mask needs a shape")
        if (
            (block is not None and checks.block_shape(block) != layout.block)
            or np.any(q_offset)
            or any(x is not None for x in placement[:2])
        ):
            raise ValueError("block and q_offset are for masks; to draw a layout as one, pass jbs.masks.blocks(layout)")
        if isinstance(x, BlockSparse):
            return counting.nonzero(x), x.shape[:-2]
        return counting.stored(layout), layout.batch_shape
    is_array = isinstance(x, jax.Array | np.ndarray)
    if not isinstance(x, Mask) and not (is_array and x.dtype == bool):
        got = f"an array of {x.dtype}; pass x != 0" if is_array else type(x).__name__
        raise TypeError(f"x must be a BlockSparse, a Layout, a mask or a boolean array, got {got}")
    if shape is None and (isinstance(x, Mask) or x.ndim < 2):
        raise ValueError("a mask has no size of its own: pass shape=(queries, keys)")
    rule = lower(as_mask("x", x), x.shape[-2:] if shape is None else shape, q_offset, *placement)
    return counting.visible(rule, _block_for(rule) if block is None else checks.block_shape(block)), rule.batch_shape


def _block_for(rule: Rule) -> Pair:
    """About 16 blocks along the longer side, but none larger than attention's tiles or the mask's own blocks."""
    fitting = min(max(1 << (max(rule.shape) // 32).bit_length(), 16), 128)
    blocks = [(fitting, fitting), *(layout.tile for layout in rule.layouts)]
    return min(height for height, _ in blocks), min(width for _, width in blocks)


def _matrices_to_draw(batch: Shape) -> tuple[list[Shape], int]:
    """The matrices to draw, and the panels in a row. Of several batch axes, the last runs along the rows."""
    count, long_axes = math.prod(batch), [size for size in batch if size > 1]
    if count == 0:
        raise ValueError(f"x has no matrix to draw: its batch shape is {batch}")
    stride = long_axes[-1] if len(long_axes) > 1 else min(count, _SIDE)
    columns = min(stride, _SIDE)
    numbers = (row * stride + column for row in range(_SIDE) for column in range(columns))
    return [tuple(map(int, np.unravel_index(number, batch))) for number in numbers if number < count], columns


def _aspect(shape: Pair) -> float:
    """Height over width. A matrix that is very flat or tall is stretched."""
    return min(max(max(shape[0], 1) / max(shape[1], 1), 1 / 4), 4)


def _make_panels(ax: Axes, rows: int, columns: int, count: int) -> np.ndarray:
    """Panels inside `ax`, which stays as a bare frame for a title and the legend."""
    ax.set_axis_off()
    cells = (divmod(number, columns) for number in range(count))
    bounds = (((at + 0.05) / columns, 1 - (row + 1) / rows, 0.9 / columns, 0.86 / rows) for row, at in cells)
    return np.array([ax.inset_axes(box) for box in bounds], object)


def _image(block_counts: BlockCounts) -> tuple[np.ndarray, Pair]:
    """RGB pixels, and how many rows and columns of the matrix they span."""
    from matplotlib.colors import to_rgba_array

    colours, empty = to_rgba_array(COLOURS)[:, :3], to_rgba_array(EMPTY_COLOUR)[0, :3]
    hue = np.tensordot(block_counts.counts, colours, (0, 0)) / np.maximum(block_counts.counts.sum(0), 1)[..., None]
    strength, span = (
        block_counts.strength,
        np.multiply(block_counts.counts.shape[1:], block_counts.cell) * block_counts.block,
    )
    if block_counts.entries is not None:
        blocks = np.ix_(
            *(np.arange(size) // side for size, side in zip(block_counts.shape, block_counts.block, strict=True))
        )
        hue, strength, span = hue[blocks], strength[blocks] * np.where(block_counts.entries, 1, 0.3), block_counts.shape
    return np.clip(empty + strength[..., None] * (hue - empty), 0, 1), (span[0], span[1])


def _draw(ax: Axes, block_counts: BlockCounts, labels: tuple[str, str], title: str) -> None:
    from matplotlib import ticker

    if 0 not in block_counts.shape:
        pixels, (height, width) = _image(block_counts)
        # "nearest" can drop a thin line of a large picture.
        smoothing = "hanning" if max(pixels.shape[:2]) > _MOST_RULED else "nearest"
        ax.imshow(pixels, extent=(0, width, height, 0), aspect="auto", interpolation=smoothing)
    height, width = (max(size, 1) for size in block_counts.shape)
    if max(block_counts.grid) <= _MOST_RULED:
        style: dict[str, Any] = {"colors": "white", "linewidths": 0.5 if max(block_counts.grid) <= 32 else 0.25}
        ax.hlines(range(block_counts.block[0], height, block_counts.block[0]), 0, width, **style)
        ax.vlines(range(block_counts.block[1], width, block_counts.block[1]), 0, height, **style)
    ax.set(
        xlim=(0, width), ylim=(height, 0), ylabel=labels[0], xlabel=labels[1], box_aspect=_aspect(block_counts.shape)
    )
    ax.grid(False)
    for axis, size in ((ax.yaxis, height), (ax.xaxis, width)):
        axis.set_major_locator(ticker.MultipleLocator(1 << ((size - 1) // (4 if size < 10**4 else 2)).bit_length()))
        axis.set_major_formatter("{x:,.0f}")
    ax.spines[:].set_visible(False)  # A spine would cover the first keys of a long mask.
    if block_counts.overflowed:
        ax.set_title(f"{title} overflowed".strip(), color="firebrick", fontsize="small")
    elif title:
        ax.set_title(title, fontsize="small", pad=3)


def _add_legend(ax: Axes, all_counts: list[BlockCounts], scope: str) -> None:
    """A legend that counts the blocks, under the axis labels."""
    from matplotlib.patches import Patch

    colours = {"full": COLOURS[FULL], "partial": COLOURS[PARTIAL], "empty": EMPTY_COLOUR}
    totals = {kind: sum(block_counts.totals[kind] for block_counts in all_counts) for kind in colours}
    bound = {} if all(block_counts.is_exact for block_counts in all_counts) else {"partial": "up to "}
    labels = {kind: f"{bound.get(kind, '')}{total:,} {kind}" for kind, total in totals.items() if total}
    ax.legend(
        handles=[Patch(color=colours[kind], label=label) for kind, label in labels.items()],
        title="blocks of {} x {}{}".format(*all_counts[0].block, scope),
        title_fontsize="small",
        fontsize="small",
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4,
        ncols=3,
        frameon=False,
        handlelength=0.9,
        handletextpad=0.4,
        columnspacing=1,
    )
