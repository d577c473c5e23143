"""How a library's process takes jobs and answers, and how the parent runs it."""

import argparse
import json
import os
import statistics
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import SIZE, measure
from benchmarks.operations.catalog import Problem

Answer = dict[str, Any]

PREFIX = "answer "


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=("parity", "speed", "warm"))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--jobs", nargs="+", help="operation:block")
    return parser.parse_args()


def parsed(job: str) -> tuple[str, int]:
    name, block = job.split(":")
    return name, int(block)


def load(folder: Path, block: int) -> tuple[Problem, Mapping[str, np.ndarray]]:
    inputs = np.load(folder / "inputs.npz")
    return Problem(block, len(inputs["mask"]), inputs["mask"], inputs["other"]), inputs


def seconds_of(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The time of a warm call. One that takes over 10 ms is only made three times."""

    def once() -> float:
        start = time.perf_counter()
        wait(call())
        return time.perf_counter() - start

    once()
    first = once()
    return statistics.median([first, once(), once()]) if first > 0.01 else measure(call, wait)[1]


def serve(jobs: Sequence[str], do: Callable[[str, int], Answer]) -> None:
    """Answers each job, and leaves after an error that spoils the CUDA context."""
    for job in jobs:
        try:
            answer = do(*parsed(job))
        except Exception as error:
            traceback.print_exc(limit=-4)
            answer = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(PREFIX + json.dumps({"job": job, **answer}), flush=True)
        if any(sign in answer.get("error", "").lower() for sign in ("illegal", "cuda error", "cuda_error")):
            return


def answers(command: Sequence[str], jobs: Sequence[str], **environment: str) -> Iterator[Answer]:
    """One answer for each job, as it arrives. If the process ends early, another takes the rest."""
    left = list(jobs)
    while left:
        before = len(left)
        full = [*command, "--jobs", *left]
        with subprocess.Popen(full, stdout=subprocess.PIPE, text=True, env=environment | dict(os.environ)) as process:
            for line in process.stdout:
                if line.startswith(PREFIX):
                    answer = json.loads(line.removeprefix(PREFIX))
                    left.remove(answer["job"])
                    yield answer
        if left and (process.returncode or len(left) == before):
            # Python's own status without an answer is a failure to start, which another try would repeat.
            lost = len(left) if len(left) == before and process.returncode in (0, 1, 2) else 1
            for job in left[:lost]:
                yield {"job": job, "error": f"the process ended with status {process.returncode}"}
            del left[:lost]
