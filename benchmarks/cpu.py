"""Times the xla backend on the CPU beside `jnp.matmul`, in float32."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import PRODUCTS
from benchmarks.jax_side import normal, product_cases, record

SIZE, BLOCK, DENSITY = 4096, 64, 0.1


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(json.dumps({"versions": {"CPU cores": len(os.sched_getaffinity(0))}}), flush=True)
    a, b = (normal(seed, (SIZE, SIZE), jnp.float32) for seed in (0, 1))
    record("jax cpu", "dense product", jnp.matmul, (a, b), np.asarray(a) @ np.asarray(b), amount=2 * SIZE**3)
    for work in PRODUCTS:
        for *case, operations in product_cases(work, BLOCK, DENSITY, SIZE, jnp.float32):
            record("jbs cpu", *case, amount=operations, block=BLOCK, density=DENSITY)


if __name__ == "__main__":
    main()
