"""A worker's side of its conversation with the scheduler: one line of JSON for each message."""

import contextlib
import dataclasses
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from benchmarks.harness.results import Record

TOLERANCE = 1e-2  # on the relative error of a bfloat16 result, in the Frobenius norm


@dataclasses.dataclass
class _State:
    pipe: IO[str] | None = None
    skipped: frozenset[str] = frozenset()
    scratch: Path = Path()
    torch_python: tuple[str, ...] = ()
    depth: int = 0  # of nested `alone` blocks


_state = _State()
_lock = threading.RLock()  # PyTorch autotunes its backward kernels on another thread.


def connect() -> dict[str, Any]:
    """Takes over standard output, so that what libraries print goes to standard error. Returns the assignment."""
    _state.pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    assignment = json.loads(sys.stdin.readline())
    _state.skipped, _state.scratch = frozenset(assignment["skipped"]), Path(assignment["scratch"])
    _state.torch_python = tuple(assignment["torch_python"])
    return assignment


def send(kind: str, **fields: Any) -> None:
    print(json.dumps({"kind": kind, **fields}), file=_state.pipe, flush=True)


def ask(kind: str) -> None:
    """Waits until the scheduler agrees."""
    send(kind)
    if not sys.stdin.readline():
        os._exit(1)  # The scheduler is gone.


def scratch() -> Path:
    """A folder in which a job can leave files for a later one."""
    _state.scratch.mkdir(parents=True, exist_ok=True)
    return _state.scratch


def torch_python() -> tuple[str, ...]:
    """The command that starts a Python with PyTorch. It is empty if the run has none."""
    return _state.torch_python


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspends all other workers, so that this one has the GPU and the CPU to itself."""
    with _lock:
        if not _state.depth:
            ask("alone")
        _state.depth += 1
    try:
        yield
    finally:
        with _lock:
            _state.depth -= 1
            if not _state.depth:
                send("together")


@contextlib.contextmanager
def reporting(what: str, optional: bool = False) -> Iterator[None]:
    """Reports an exception and goes on, unless it has spoiled the CUDA context. An optional failure is only logged."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        text = f"{type(error).__name__}: {error}"
        lacks_memory = bool(re.search(r"out.?of.?memory|resource_exhausted|alloc_failed", text, re.IGNORECASE))
        if lacks_memory or not optional:
            why = re.sub(r"(?<!\w)/[\w./+-]+", "...", text.splitlines()[0])[:200]  # without this machine's paths
            send("failure", what=what, why=why, lacks_memory=lacks_memory)
        if re.search(r"illegal (memory|address|instruction)|cuda.error", text, re.IGNORECASE):
            raise SystemExit(3) from None


def is_wanted(label: Record) -> bool:
    """False for what an earlier try has measured."""
    return label.key not in _state.skipped


def attempt(
    label: Record, measure: Callable[[], dict[str, Any]], tolerance: float = TOLERANCE, optional: bool = False
) -> None:
    """Records `label` with the fields that `measure` returns, unless it raises or finds a wrong result."""
    if is_wanted(label):
        with reporting(label.key, optional):
            record = label._replace(**measure())
            if record.error is not None and not record.error <= tolerance:
                raise AssertionError(f"wrong result: the relative error is {record.error:.2g}, over {tolerance:g}")
            send("record", record=record.fields())
