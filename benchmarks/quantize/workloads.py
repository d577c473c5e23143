"""The matrix that is packed and unpacked."""

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job, sized

SHAPE = sized((262_144, 4096), (128, 64))
DTYPES = ("float32", "bfloat16")
CHECKED = 64  # the last rows, which are compared with the xla backend

JOBS = (Job("quantize.with_jax.conversions", 30, tuple((dtype,) for dtype in DTYPES)), *ceilings.JOBS)
