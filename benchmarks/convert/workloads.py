"""The conversions."""

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job
from benchmarks.harness.patterns import PATTERNS

CONVERSIONS = ("to_sparse", "to_dense", "transpose")

JOBS = (Job("convert.with_jax.conversions", 24, PATTERNS), *ceilings.JOBS)
