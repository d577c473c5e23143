"""Runs jobs side by side, since most of their time goes into compiling, but lets only one be timed at a time.

A worker starts once the GPU has room for the memory that its job declares. When it asks to be alone, to time or to
autotune something, every other worker is suspended with SIGSTOP until it has finished.
"""

import contextlib
import dataclasses
import json
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.jobs import ROOT, TINY_VARIABLE, Job
from benchmarks.harness.results import Record, Results

_CONTEXT_GIB = 1.25  # what CUDA and its libraries take in each process, outside the allocator
_SPARE_GIB = 2
_LOOKAHEAD = 6  # workers that import their libraries, or wait for memory, beside those that run
_MOST_OVERTAKEN = 24
_DRAIN_SECONDS = 0.03  # for the kernels that suspended workers had queued
_LINGER_SECONDS = 0.01  # An autotuner asks to be alone again at once.
_LONGEST_ALONE_SECONDS = 120


def find_gpu() -> tuple[str, float]:
    """The name and the GiB of the first visible GPU, or an empty name."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={first}", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mib = subprocess.run(command, capture_output=True, text=True, check=True).stdout.rsplit(",", 1)
        return name.strip(), float(mib) / 1024
    except (OSError, ValueError, subprocess.CalledProcessError):
        return "", 0


@dataclasses.dataclass(eq=False)
class _Task:
    """One try at a job. Several families may share a job, which then runs once for all of them."""

    job: Job
    families: list[str]
    gib: float
    is_retry: bool = False
    hopeless: frozenset[str] = frozenset()  # what the first try failed at, for another reason than memory
    process: Any = None
    is_ready: bool = False
    started: bool = False
    overtaken: int = 0  # by later jobs, while it waited for memory
    failures: dict[str, bool] = dataclasses.field(default_factory=dict)  # whether each was for lack of memory

    @property
    def footprint(self) -> float:
        if self.job.is_exclusive:
            return math.inf
        return sum(gib + _CONTEXT_GIB for gib in (self.gib, self.job.guest_gib) if gib)

    def tell(self, line: str = "go") -> None:
        with contextlib.suppress(OSError):  # Its end is about to be reported.
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Scheduler:
    def __init__(
        self,
        results: Mapping[str, Results],
        out: Path,
        pythons: Mapping[str, Sequence[str]],
        processes: int,
        gpu_gib: float,
    ) -> None:
        self.results, self.out, self.pythons, self.processes, self.gpu_gib = results, out, pythons, processes, gpu_gib
        self.tiny = any(own.tiny for own in results.values())
        self.pending: list[_Task] = []
        self.live: list[_Task] = []
        self.queued: list[_Task] = []  # those that have asked to be alone
        self.alone: _Task | None = None
        self.is_suspended = False
        self.messages: queue.SimpleQueue[tuple[_Task, dict[str, Any]]] = queue.SimpleQueue()
        self.began = self.alone_since = time.monotonic()
        self.seconds_alone = 0.0

    def run(self, jobs: Mapping[str, Sequence[Job]], seconds: float | None) -> list[str]:
        """Runs each family's jobs, saving every result as it comes. Returns those that failed or did not end."""
        self.out.mkdir(parents=True, exist_ok=True)
        self.pending = self._tasks(jobs)
        tasks = list(self.pending)
        try:
            while (self.pending or self.live) and not (seconds and time.monotonic() - self.began > seconds):
                self._step()
        finally:
            for task in self.live:
                task.signal(signal.SIGKILL)
            for task in self.live:
                task.process.wait()
        self._log(f"{self.seconds_alone:.0f} s of the run had one worker alone")
        return [t.job.name for t in tasks if t.job.name not in self.results[t.families[0]].finished]

    def _tasks(self, jobs: Mapping[str, Sequence[Job]]) -> list[_Task]:
        tasks: dict[str, _Task] = {}
        for family, own in jobs.items():
            finished = self.results[family].finished
            for job in own:
                can_run = job.framework in self.pythons and (not job.after or job.after in (*tasks, *finished))
                if can_run and job.name not in finished:
                    gib = min(job.gib, 2) if self.tiny else job.gib
                    tasks.setdefault(job.name, _Task(job, [], self._fitted(gib))).families.append(family)
        return list(tasks.values())

    def _fitted(self, gib: float) -> float:
        return max(0, min(gib, self.gpu_gib - _SPARE_GIB - _CONTEXT_GIB - 0.01))

    def _log(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:6.1f} s  {text}", flush=True)

    def _step(self) -> None:
        if self.alone and time.monotonic() - self.alone_since > _LONGEST_ALONE_SECONDS:
            self.alone.signal(signal.SIGKILL)
        if not self.alone and self.queued:
            self._isolate(self.queued.pop(0))
        if not self.is_suspended:
            self._launch()
            self._admit()
        is_lingering = self.is_suspended and not self.alone
        try:
            self._receive(*self.messages.get(timeout=_LINGER_SECONDS if is_lingering else 0.5))
        except queue.Empty:
            if is_lingering:
                self.is_suspended = False
                for task in self.live:
                    task.signal(signal.SIGCONT)

    def _isolate(self, chosen: _Task) -> None:
        others = [task for task in self.live if task is not chosen]
        for task in others:
            task.signal(signal.SIGSTOP)
        if not self.is_suspended and any(task.started and task.gib for task in others):
            time.sleep(_DRAIN_SECONDS)
        self.alone, self.alone_since, self.is_suspended = chosen, time.monotonic(), True
        chosen.signal(signal.SIGCONT)
        chosen.tell()

    def _launch(self) -> None:
        for task in list(self.pending):
            waiting = sum(not other.started for other in self.live)
            if waiting >= min(_LOOKAHEAD, self.processes):
                return
            if not any(other.job.name == task.job.after for other in (*self.pending, *self.live)):
                self.pending.remove(task)
                self._spawn(task)

    def _admit(self) -> None:
        """Small jobs may pass one that waits for more memory, but not for ever."""
        passed: list[_Task] = []
        for task in (task for task in self.live if task.is_ready and not task.started):
            running = [other for other in self.live if other.started]
            if len(running) >= self.processes or any(other.overtaken >= _MOST_OVERTAKEN for other in passed):
                return
            if task.gib and running and sum(other.footprint for other in (task, *running)) > self.gpu_gib - _SPARE_GIB:
                passed.append(task)
                continue
            for other in passed:
                other.overtaken += 1
            task.started = True
            self._log(f"start {task.job.name}")
            task.tell()

    def _spawn(self, task: _Task) -> None:
        environment = {TINY_VARIABLE: str(int(self.tiny)), **dict(task.job.environment)}
        if task.gib:  # PyTorch's workers limit themselves by the same variable.
            fraction = f"{task.gib / self.gpu_gib:.4f}"
            environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction}
        else:
            environment["JAX_PLATFORMS"] = "cpu"
        command = [*self.pythons[task.job.framework], "-m", "benchmarks.harness.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            task.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, process_group=0, **pipes)
        except OSError as error:
            raise SystemExit(f"cannot start {command[0]}: {error.strerror}") from None
        self.live.append(task)
        known = set.intersection(*(set(self.results[family].records) for family in task.families))
        scratch = str(self.out.resolve() / "scratch")
        assignment = {"job": dataclasses.asdict(task.job), "skipped": sorted(known | task.hopeless), "scratch": scratch}
        task.tell(json.dumps(assignment | {"torch_python": self.pythons.get("torch", ())}))
        threading.Thread(target=self._listen, args=(task,), daemon=True).start()

    def _listen(self, task: _Task) -> None:
        def read() -> None:
            for line in task.process.stdout:
                with contextlib.suppress(ValueError):  # A wrapper of Python may print something first.
                    self.messages.put((task, json.loads(line)))

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        status = task.process.wait()
        task.signal(signal.SIGKILL)  # Its compiler processes may be left, and hold the pipe open.
        reader.join(timeout=5)
        self.messages.put((task, {"kind": "ended", "status": status}))

    def _receive(self, task: _Task, message: dict[str, Any]) -> None:
        kind = message["kind"]
        if kind in ("together", "ended") and self.alone is task:
            self.seconds_alone += time.monotonic() - self.alone_since
            self.alone = None
        match kind:
            case "start":
                task.is_ready = True
            case "alone":
                self.queued.append(task)
            case "shrink":
                task.gib = min(task.gib, message["gib"])
            case "versions":
                for family in task.families:
                    self.results[family].versions |= message["versions"]
            case "record":
                self._record(task, Record(**message["record"]))
            case "failure":
                self._fail(task, message["what"], message["why"], message["lacks_memory"])
            case "ended":
                self._end(task, message["status"])

    def _save(self, task: _Task) -> None:
        for family in task.families:
            self.results[family].save(self.out / f"{family}.json")

    def _record(self, task: _Task, record: Record) -> None:
        self._log(f"{record.key}: " + (f"{record.seconds * 1e3:.3f} ms" if record.seconds else f"error {record.error}"))
        for family in task.families:
            self.results[family].records[record.key] = record
            self.results[family].failures.pop(record.key, None)
        self._save(task)

    def _fail(self, task: _Task, what: str, why: str, lacks_memory: bool) -> None:
        self._log(f"FAILED {what}: {why}")
        task.failures[what] = lacks_memory
        for family in task.families:
            self.results[family].failures[what] = why
        self._save(task)

    def _end(self, task: _Task, status: int) -> None:
        """A job that crashed, or lacked memory, gets a second try at what is left of it."""
        self.live.remove(task)
        self.queued = [other for other in self.queued if other is not task]
        self._log(f"end {task.job.name}")
        job, lacks_memory = task.job, any(task.failures.values())
        if status:
            self._fail(task, job.name, f"the process ended with status {status}", lacks_memory=False)
        if task.started and not task.is_retry and (status or lacks_memory):
            hopeless = frozenset(what for what, was_memory in task.failures.items() if not was_memory)
            gib = self._fitted(2 * task.gib + 4) if lacks_memory else task.gib
            self.pending.insert(0, _Task(job, task.families, gib, is_retry=True, hopeless=hopeless))
        elif not task.failures:
            for results in (self.results[family] for family in task.families):
                stale = [what for what in results.failures if what.partition(": ")[0] == job.name]
                results.failures = {what: why for what, why in results.failures.items() if what not in stale}
                if not task.hopeless & results.failures.keys():
                    results.finished.append(job.name)
            self._save(task)
