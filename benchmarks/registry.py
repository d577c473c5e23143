"""The families of benchmarks, in the order in which they run. Each is a folder beside this file."""

import importlib
from collections.abc import Sequence

from benchmarks.harness.jobs import Job
from benchmarks.harness.markdown import Report

FAMILIES = (
    "llm",
    "attention",
    "programmable",
    "paged",
    "selected",
    "output_layer",
    "moe",
    "sharding",
    "matmul",
    "graphs",
    "ragged_dot",
    "logits",
    "embedding",
    "models",
    "quantize",
    "rowwise",
    "indexing",
    "convert",
    "rearrange",
    "elementwise",
    "layouts",
    "parity",
    "cpu",
    "startup",
)


def jobs_of(family: str, with_optional: bool = False) -> Sequence[Job]:
    jobs = importlib.import_module(f"benchmarks.{family}.workloads").JOBS
    return [job for job in jobs if with_optional or not job.is_optional]


def report_of(family: str) -> Report:
    return importlib.import_module(f"benchmarks.{family}.tables").REPORT
