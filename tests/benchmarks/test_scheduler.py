"""Which jobs the runner lets onto the GPU together. The workers are stand-ins that only follow its protocol."""

import itertools
import re
import sys

import pytest

from benchmarks.harness.jobs import Job
from benchmarks.harness.results import Results
from benchmarks.harness.scheduler import Scheduler

pytestmark = pytest.mark.once

# Each stays until both have asked to start, so that the scheduler has the choice to run them together.
WORKER = """
import os, sys, time
folder = sys.argv[1]
input()
print('{"kind": "start"}', flush=True)
open(f"{folder}/{os.getpid()}", "w").close()
input()
while len(os.listdir(folder)) < 2:
    time.sleep(0.01)
time.sleep(0.2)
"""


@pytest.mark.parametrize(
    "gpu_gib, is_exclusive, together",
    [(140, False, 2), (80, False, 1), (140, True, 1)],
    ids=["room", "full", "exclusive"],
)
def test_jobs_share_the_gpu_only_if_they_fit_and_may(gpu_gib, is_exclusive, together, tmp_path, capsys):
    jobs = [Job("llm.with_jax.large", 76, is_exclusive=is_exclusive), Job("llm.with_jax.small", 8)]
    (workers := tmp_path / "workers").mkdir()
    pythons = {"jax": [sys.executable, "-c", WORKER, str(workers)]}
    scheduler = Scheduler({"llm": Results("a GPU", "abc1234", cores=2)}, tmp_path, pythons, 2, gpu_gib)
    assert scheduler.run({"llm": jobs}, seconds=60) == []
    events = re.findall(r" s  (start|end) ", capsys.readouterr().out)
    assert max(itertools.accumulate(1 if event == "start" else -1 for event in events)) == together
