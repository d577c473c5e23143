"""The operations that both libraries have, and their inputs."""

import functools

import numpy as np

from benchmarks.harness.blockwise.workloads import AXES, Operation, Problem, expanded
from benchmarks.harness.jobs import Job, sized
from benchmarks.indexing import workloads as indexing
from benchmarks.rearrange import workloads as rearrange
from benchmarks.rowwise import workloads as rowwise

BLOCK, BATCH, SIZE = 32, 4, sized(256, 128)
TF32 = 5e-3
# The code of each operation is in the `with_jax.py` and `with_torch.py` of the family that it is listed under.
_BY_FAMILY = {
    "parity": {
        "attention": Operation(("q", "k", "values", "visible"), tolerance=TF32),
        "matmul": Operation(("x", "y"), tolerance=TF32),
        "linear": Operation(("x", "term", "bias"), tolerance=TF32),
        "to_sparse": Operation(("dense",)),
        **dict.fromkeys(("to_dense", "transpose"), Operation()),
        **dict.fromkeys(("from_dense", "with_block"), Operation(gradient=False)),
    },
    "rowwise": rowwise.OPERATIONS,
    "indexing": indexing.OPERATIONS,
    "rearrange": rearrange.OPERATIONS,
}
FAMILY_OF = {name: family for family, own in _BY_FAMILY.items() for name, x in own.items() if x.shared and x.compared}
OPERATIONS = {name: _BY_FAMILY[family][name] for name, family in FAMILY_OF.items()}


@functools.cache
def inputs() -> tuple[Problem, dict[str, np.ndarray]]:
    """Each matrix has a pattern of its own, one has an empty block row, and some indices point at absent blocks."""
    rng, grid = np.random.default_rng(0), SIZE // BLOCK
    mask, other = rng.random((2, BATCH, grid, grid)) < 0.4
    mask[0, 1] = False
    p = Problem(BLOCK, BATCH, mask, other | np.eye(grid, dtype=bool))
    floats = ("x", "y", "dense", "u", "v", "term", "bias", "q", "k", "values")
    arrays = {key: rng.standard_normal(p.dense_shape(key), np.float32) for key in floats}
    arrays["visible"] = (rng.random(p.shape) < 0.8) & expanded(p.other, BLOCK)
    for name, axis in AXES.items():
        arrays[f"index_{name}"] = rng.integers(p.shape[axis], size=p.shape, dtype=np.int32)
        arrays[f"distinct_{name}"] = rng.random(p.shape).argsort(axis).astype(np.int32)
        # Each block points at two positions at most, so that the blocks aimed at are not simply all.
        usual, rare = expanded(rng.integers(p.shape[axis], size=(2, *mask.shape), dtype=np.int32), BLOCK)
        arrays[f"narrow_{name}"] = np.where(rng.random(p.shape) < 1e-3, rare, usual)
    return p, arrays


def cotangent(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _jobs(family: str) -> tuple[Job, Job]:
    """blksprs saves its results, and jbs's job compares with them. blksprs need not try all its kernels."""
    cases = tuple((name,) for name, own in FAMILY_OF.items() if own == family)
    theirs = Job("parity.with_torch.save", 1, cases, family, environment=(("BLKSPRS_AUTOTUNE", "TEST"),))
    return theirs, Job("parity.with_jax.compare", 1, cases, family, after=theirs.name)


JOBS = tuple(job for family in _BY_FAMILY for job in _jobs(family))
