"""The process that runs one job."""

import gc
import importlib
import os
import sys

from benchmarks.harness import channel
from benchmarks.harness.jobs import Job


def main() -> None:
    assignment = channel.connect()
    job = Job(**assignment["job"])
    if job.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.cores])
    framework = importlib.import_module(f"benchmarks.harness.with_{job.framework}")
    channel.ask("start")  # Nothing before this line may touch the GPU, whose memory others may be using.
    channel.send("versions", versions=framework.start(job))
    module, _, name = job.target.rpartition(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    for case in job.cases:
        with channel.reporting(f"{job.name}: {', '.join(map(str, case))}".removesuffix(": ")):
            function(*case)
        gc.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # The libraries take seconds to shut down, while other jobs wait for the memory.


if __name__ == "__main__":
    main()
