"""The operations, their operands and the sizes, which both libraries share. NumPy only."""

import dataclasses
from typing import NamedTuple

import numpy as np

from benchmarks.common import SIZE, random_mask

AXES = {"columns": -1, "rows": -2, "batch": -3}
CASES = {128: (0.5, 16), 64: (0.25, 32), 32: (0.1, 80)}  # block: density and batch, for 1 GiB of bfloat16
HEAD = 64
EPSILON = 1e-5
COPY = "device_copy"
BUILDS = ("layout_from_mask", "layout_banded", "layout_random")


class Operation(NamedTuple):
    """What is known of an operation beside its code, which `ours` and `theirs` hold."""

    operands: tuple[str, ...]
    shared: bool = True  # blksprs has it
    gradient: bool = True  # and can differentiate it
    timed: bool = True
    streams: bool = False  # a copy or a row operation, which has a target of its own
    tolerance: float = 1e-5  # on the largest difference, relative to the largest value
    blocks: tuple[int, ...] = tuple(CASES)  # those that it is timed with


X = ("x",)
TF32 = 5e-3
# `scatter_sum_columns` of integers, into a dynamic layout that is WIDER, and into rows that store LONGER times as much.
HARD_SCATTERS = {"scatter_int32_columns": "counts", "scatter_wide_columns": "x", "scatter_long_columns": "x"}
WIDER, LONGER = 16, 32
OPERATIONS = {
    "attention": Operation(("q", "k", "values", "visible"), timed=False, tolerance=TF32),
    "matmul": Operation(("x", "y"), timed=False, tolerance=TF32),
    "linear": Operation(("x", "term", "bias"), timed=False, tolerance=TF32),
    "to_sparse": Operation(("dense",), timed=False),
    **dict.fromkeys(("to_dense", "softmax", "transpose", "relayout_coarser"), Operation(X, timed=False)),
    **dict.fromkeys(("from_dense", "with_block"), Operation(X, gradient=False, timed=False)),
    **dict.fromkeys(("row_sum", "row_max"), Operation(X, gradient=False, streams=True)),
    **dict.fromkeys(("row_add", "row_sub"), Operation(("x", "u"), gradient=False, streams=True)),
    "add_stored_dense": Operation(("x", "term"), shared=False, streams=True),
    "add_stored_bias": Operation(("x", "bias"), shared=False, streams=True),
    "map_rows": Operation(("x", "bias")),
    "block_norms": Operation(X, shared=False, streams=True),
    **dict.fromkeys(("broadcast_add", "broadcast_sub"), Operation(("u", "v"), gradient=False, streams=True)),
    **{f"gather_{axis}": Operation(("x", f"index_{axis}")) for axis in AXES},
    **{f"scatter_sum_{axis}": Operation(("x", f"index_{axis}")) for axis in AXES},
    **{f"scatter_set_{axis}": Operation(("x", f"distinct_{axis}"), gradient=False) for axis in AXES},
    **{name: Operation((x, "index_columns"), blocks=(128,)) for name, x in HARD_SCATTERS.items()},
    **{f"from_targets_{axis}": Operation((f"narrow_{axis}",), gradient=False) for axis in AXES},
    **dict.fromkeys(("tile_batch", "tile_columns", "repeat_batch"), Operation(X, streams=True)),
    **dict.fromkeys(("repeat_rows", "repeat_columns"), Operation(X, shared=False, streams=True)),
    **dict.fromkeys(("split", "merge", "relayout_finer", "relayout_pattern"), Operation(X, streams=True)),
}


def axis_of(name: str) -> int | None:
    """The axis that the name of an operation, or of an index, ends in."""
    return AXES.get(name.rpartition("_")[2])


def stem_of(name: str) -> str:
    """The name without its axis."""
    if name in HARD_SCATTERS:
        return "scatter_sum"
    return name.rpartition("_")[0] if axis_of(name) else name


def is_sparse(operand: str) -> bool:
    return operand in ("x", "y", "counts") or axis_of(operand) is not None


def expanded(mask: np.ndarray, factor: int) -> np.ndarray:
    return mask.repeat(factor, -2).repeat(factor, -1)


@dataclasses.dataclass
class Problem:
    """`y` lies on `other` and all other sparse operands on `mask`; 2-D masks serve the whole batch."""

    block: int
    batch: int
    mask: np.ndarray
    other: np.ndarray

    @classmethod
    def timed(cls, name: str, block: int, size: int = SIZE, batch: int | None = None) -> "Problem":
        """Square, but for two of the `HARD_SCATTERS`."""
        density, usual = CASES[block]
        masks = [random_mask(block, density, seed, size) for seed in (0, 1)]
        if name == "scatter_wide_columns":
            masks = [np.kron(mask, np.arange(WIDER) == 0) for mask in masks]
        if name == "scatter_long_columns":
            masks = [mask.reshape(max(len(mask) // LONGER, 1), -1) for mask in masks]
        return cls(block, batch or usual, *masks)

    @property
    def size(self) -> int:
        return self.mask.shape[-1] * self.block

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.mask.shape[-2] * self.block, self.size

    def dense_shape(self, operand: str) -> tuple[int, ...]:
        shapes = {"u": self.shape[:2], "v": self.shape[:2], "term": self.shape[1:], "bias": self.shape[2:]}
        return (*self.shape[:2], HEAD) if operand in ("q", "k", "values") else shapes.get(operand, self.shape)

    def choices(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """For each stored block, the stored blocks of its line along `axis` (padded), and their number."""
        lines, line = self.mask if axis == -1 else self.mask.T, np.nonzero(self.mask)[0 if axis == -1 else 1]
        return np.argsort(~lines, -1, kind="stable")[line].astype(np.int32), lines.sum(-1)[line].astype(np.int32)


def cotangent(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)
