"""The jobs that measure the ceilings. The better of JAX's rate and PyTorch's counts."""

from benchmarks.harness.jobs import Job

COPY, DENSE_PRODUCT = "device copy", "dense product"
JOBS = (Job("ceilings.with_jax.ceilings", 20), Job("ceilings.with_torch.ceilings", 20))
