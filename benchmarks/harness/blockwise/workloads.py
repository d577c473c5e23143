"""The operands and sizes that both libraries get."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.harness.jobs import Job, sized
from benchmarks.harness.patterns import on_pattern, random_mask

AXES = {"columns": -1, "rows": -2, "batch": -3}
CASES = {128: (0.5, 16), 64: (0.25, 32), 32: (0.1, 80)}  # block: density and batch, for 1 GiB of bfloat16
HEAD = 64


class Operation(NamedTuple):
    """What is known of an operation beside its code, which a family's `with_jax.py` and `with_torch.py` hold."""

    operands: tuple[str, ...] = ("x",)
    shared: bool = True  # blksprs has it
    gradient: bool = True  # and can differentiate it
    compared: bool = True  # by the family parity, if it is shared
    blocks: tuple[int, ...] = tuple(CASES)  # those that it is timed with
    tolerance: float = 1e-5  # on the largest difference, relative to the largest value
    gib: float = 0  # the memory of a job of its own, if it needs much more than the others


def timing_jobs(family: str, operations: Mapping[str, Operation]) -> list[Job]:
    """For each library, a job for each block size, and one for each operation that needs much memory."""
    jobs = []
    for framework, gib in (("jax", 20), ("torch", 14)):
        target = f"{family}.with_{framework}.time_operation"
        own = {name: x for name, x in operations.items() if framework == "jax" or x.shared}
        for block in CASES:
            if cases := tuple((name, block) for name, x in own.items() if block in x.blocks and not x.gib):
                jobs.append(Job(target, gib, cases, label=str(block)))
        jobs += [Job(target, x.gib, tuple((name, b) for b in x.blocks), label=name) for name, x in own.items() if x.gib]
    return jobs


def work_of(name: str, block: int) -> str:
    return on_pattern(name, block, CASES[block][0])


def axis_of(name: str) -> int | None:
    """The axis that the name of an operation, or of an index, ends in."""
    return AXES.get(name.rpartition("_")[2])


def stem_of(name: str) -> str:
    """The name without its axis."""
    return name.rpartition("_")[0] if axis_of(name) else name


def is_sparse(operand: str) -> bool:
    return operand in ("x", "y", "counts") or axis_of(operand) is not None


def expanded(mask: np.ndarray, factor: int) -> np.ndarray:
    return mask.repeat(factor, -2).repeat(factor, -1)


@dataclasses.dataclass
class Problem:
    """`y` lies on `other` and all other sparse operands on `mask`. A 2-D mask serves the whole batch."""

    block: int
    batch: int
    mask: np.ndarray
    other: np.ndarray

    @classmethod
    def timed(cls, block: int) -> "Problem":
        density, batch = CASES[block]
        return cls(block, sized(batch, 2), *(random_mask(block, density, seed) for seed in (0, 1)))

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
        """For each stored block, the stored blocks of its block row or column (padded), and their number."""
        mask, own = self.mask if axis == -1 else self.mask.T, np.nonzero(self.mask)[0 if axis == -1 else 1]
        return np.argsort(~mask, -1, kind="stable")[own].astype(np.int32), mask.sum(-1)[own].astype(np.int32)
