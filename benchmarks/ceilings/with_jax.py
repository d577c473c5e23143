"""Times a copy and a dense product in JAX."""

import jax.numpy as jnp

from benchmarks.ceilings.workloads import COPY, DENSE_PRODUCT
from benchmarks.harness.patterns import BATCH, SIZE
from benchmarks.harness.results import Record
from benchmarks.harness.with_jax import normal, record


def ceilings() -> None:
    a, b, source = normal(0, (SIZE, SIZE)), normal(1, (SIZE, SIZE)), normal(0, (BATCH, SIZE, SIZE))
    expected = a.astype(jnp.float32) @ b.astype(jnp.float32)
    record(Record(DENSE_PRODUCT, "JAX", amount=2 * SIZE**3), jnp.matmul, (a, b), expected, autotuned=True)
    record(Record(COPY, "JAX", amount=2 * source.nbytes), jnp.copy, (source,), source)
