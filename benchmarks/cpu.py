"""Times the xla backend on the CPU beside `jnp.matmul` and `jax.nn.dot_product_attention`, in float32."""

import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.common import PRODUCTS
from benchmarks.jax_side import normal, product_cases, record

SIZE, BLOCK, DENSITY = 4096, 64, 0.1


def attention(length: int = 8192, window: int = 256) -> None:
    """Four heads of 64, beside JAX's attention with the same mask."""
    qkv = [normal(seed, (1, length, 4, 64), jnp.float32) for seed in range(3)]
    masked = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(window - 1, 0))
    expected = jax.jit(masked)(*qkv)
    record("jax cpu", "attention", masked, qkv, expected)
    record("jbs cpu", "attention", functools.partial(jbs.attention, mask=jbs.masks.window(window - 1)), qkv, expected)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(json.dumps({"versions": {"CPU cores": len(os.sched_getaffinity(0))}}), flush=True)
    a, b = (normal(seed, (SIZE, SIZE), jnp.float32) for seed in (0, 1))
    record("jax cpu", "dense product", jnp.matmul, (a, b), np.asarray(a) @ np.asarray(b), amount=2 * SIZE**3)
    for work in PRODUCTS:
        for *case, operations in product_cases(work, BLOCK, DENSITY, SIZE, jnp.float32):
            record("jbs cpu", *case, amount=operations, block=BLOCK, density=DENSITY)
    attention()


if __name__ == "__main__":
    main()
