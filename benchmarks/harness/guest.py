"""A PyTorch process that serves a JAX worker, so that the two libraries can be timed in turns.

It shares the worker's process group, so the scheduler suspends and ends the two together.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import channel
from benchmarks.harness.results import Record
from benchmarks.harness.timing import Contender


class Guest:
    """Calls `target`, which returns versions and a list of `Contender`s. It compiles while the worker does.

    A target that autotunes returns a function that does so and gives those two. That runs while the worker is alone.
    """

    def __init__(self, target: str, *args: Any) -> None:
        self.target = target
        command = [*channel.torch_python(), "-m", __name__, target, json.dumps(args)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def contenders(self) -> Iterator[Contender]:
        versions, labels = self._reply() or self._autotuned()
        channel.send("versions", versions=versions)
        for index, label in enumerate(labels):
            yield Contender(Record(**label), lambda calls, index=index: self._batch(index, calls))

    def _autotuned(self) -> Any:
        with channel.alone():
            print(file=self.process.stdin, flush=True)
            return self._reply()

    def _batch(self, index: int, calls: int) -> float:
        print(index, calls, file=self.process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        for line in self.process.stdout:
            with contextlib.suppress(ValueError):  # A wrapper of Python may print something first.
                return json.loads(line)
        raise RuntimeError(f"{self.target} ended with status {self.process.wait()}")


def serve(target: str, args: str) -> None:
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, _, name = target.rpartition(".")
    found = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(args))
    if callable(found):
        print(json.dumps(None), file=pipe, flush=True)
        if not sys.stdin.readline():
            return  # The worker is gone.
        found = found()
    versions, contenders = found
    print(json.dumps([versions, [x.label.fields() for x in contenders]]), file=pipe, flush=True)
    for line in sys.stdin:
        index, calls = map(int, line.split())
        print(contenders[index].batch(calls), file=pipe, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
