"""Gives both libraries the same float32 inputs, and compares values and gradients as dense arrays."""

import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.markdown import judged, table
from benchmarks.operations import worker
from benchmarks.operations.catalog import AXES, OPERATIONS, Problem, expanded

BLOCK, BATCH = 32, 4
# Many processes share the GPU, and blksprs need not try all its kernels.
ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "BLKSPRS_AUTOTUNE": "TEST", "OMP_NUM_THREADS": "1"}


def inputs(size: int) -> dict[str, np.ndarray]:
    """Each matrix has a pattern of its own, one has an empty block row, and some indices point at absent blocks."""
    rng, grid = np.random.default_rng(0), size // BLOCK
    mask, other = rng.random((2, BATCH, grid, grid)) < 0.4
    mask[0, 1] = False
    p = Problem(BLOCK, BATCH, mask, other | np.eye(grid, dtype=bool))
    floats = ("x", "y", "dense", "u", "v", "term", "bias", "q", "k", "values")
    arrays = {key: rng.standard_normal(p.dense_shape(key), np.float32) for key in floats}
    arrays["visible"] = (rng.random(p.shape) < 0.8) & expanded(p.other, BLOCK)
    for name, axis in AXES.items():
        arrays[f"index_{name}"] = rng.integers(p.shape[axis], size=p.shape, dtype=np.int32)
        arrays[f"distinct_{name}"] = rng.random(p.shape).argsort(axis).astype(np.int32)
        # Each block points at two places at most, so that the blocks aimed at are not simply all.
        usual, rare = expanded(rng.integers(p.shape[axis], size=(2, *mask.shape), dtype=np.int32), BLOCK)
        arrays[f"narrow_{name}"] = np.where(rng.random(p.shape) < 1e-3, rare, usual)
    return {"mask": p.mask, "other": p.other, **arrays}


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest, relative to the largest finite value. Other shapes and any NaN give infinity."""
    ours, theirs = ours.astype(float), theirs.astype(float)
    if ours.shape != theirs.shape or np.isnan(ours).any() or np.isnan(theirs).any():
        return np.inf
    differs = ours != theirs
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
    return float(np.abs(ours[differs] - theirs[differs]).max(initial=0) / scale)


def compared(folder: Path, name: str) -> tuple[list[str], bool]:
    ours, theirs = (np.load(folder / f"{library}-{name}.npz") for library in ("jbs", "blksprs"))
    errors, limit = {key: difference(ours[key], theirs[key]) for key in ours}, OPERATIONS[name].tolerance
    cells = {key: judged(f"{error:.1e}", error <= limit) for key, error in errors.items()}
    value, agrees = cells.pop("value"), max(errors.values()) <= limit
    gradients = ", ".join(f"{key} {cell}" for key, cell in cells.items()) or "-"
    return [value, gradients, f"{limit:.0e}", "agrees" if agrees else "**differs**"], agrees


def run(names: Sequence[str], commands: dict[str, list[str]], size: int, processes: int) -> tuple[str, bool]:
    """The table, and whether all went well."""
    failed: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "inputs.npz", **inputs(size))

        def share(library: str, jobs: list[str]) -> None:
            for answer in worker.answers([*commands[library], "parity", "--folder", folder], jobs, **ENVIRONMENT):
                name = worker.parsed(answer["job"])[0]
                sys.stdout.write(f"{library} {name}: {answer.get('error', 'ran')}\n")
                sys.stdout.flush()
                if "error" in answer:
                    failed.setdefault(name, []).append(library)

        jobs, each = [f"{name}:{BLOCK}" for name in names], max(1, processes // len(commands))
        with ThreadPoolExecutor(processes) as pool:
            tasks = [pool.submit(share, library, jobs[i::each]) for library in commands for i in range(each)]
        for task in tasks:
            task.result()
        rows, is_good = [], not failed
        for name in names:
            if name in failed:
                cells = ["-", "-", "-", f"**failed in {' and '.join(failed[name])}**"]
            elif "blksprs" in commands:
                cells, agrees = compared(Path(folder), name)
                is_good &= agrees
            else:
                cells = ["-", "-", "-", "ran, not compared"]
            rows.append([name, *cells])
    intro = f"float32, {BATCH} x {size} x {size}, blocks of {BLOCK}. Largest differences, over the largest value."
    header = ["Operation", "Value", "Gradients", "Tolerance", "Result"]
    return f"### Parity with blksprs\n\n{intro}\n\n{table(header, rows)}\n", is_good
