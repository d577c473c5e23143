"""The programs whose first calls are timed, and the states of the caches."""

from benchmarks.harness.jobs import Job, sized

PROGRAMS = ("causal attention", "attention on documents", "product in blocks of 128", "product in blocks of 64")
COLD, AFTER_FORWARD = "nothing cached", "after a forward call"
WARM, WITH_JAX_CACHE = "second process", "second process, with JAX's cache"
STATES = (COLD, AFTER_FORWARD, WARM, WITH_JAX_CACHE)
TABLES = {"10 tables": sized(10, 2), "100 tables": sized(100, 3)}
HEIGHTS = {"equal heights": 0, "different heights": 37}  # how many more rows each table has than the one before

JOBS = (
    Job("startup.with_jax.first_calls", 4, tuple((name,) for name in PROGRAMS)),
    Job("startup.with_jax.adagrad", 0, after="startup.with_jax.first_calls"),
)
