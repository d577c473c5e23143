"""The layouts that are built."""

from benchmarks.harness.jobs import Job, sized

BUILDERS = ("from_mask", "banded", "random")
GRID = sized(2048, 64)  # blocks a side, of which a quarter are stored: 2^20, or a few more
STATIC, REBUILT = "sparse @ dense, static layout", "sparse @ dense, layout rebuilt in each call"

JOBS = (Job("layouts.with_jax.build", 2, tuple((name,) for name in BUILDERS)), Job("layouts.with_jax.rebuild", 8))
