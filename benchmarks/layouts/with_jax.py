"""Times building a static layout, and a product whose layout is built from a mask in each call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.harness import channel, timing
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import record
from benchmarks.layouts.workloads import GRID, REBUILT, STATIC
from benchmarks.matmul.with_jax import steps


def build(name: str) -> None:
    """Times the first build, since a static layout is usually built once."""
    shape, mask, key = (16 * GRID, 16 * GRID), np.random.default_rng(0).random((GRID, GRID)) < 0.251, jax.random.key(0)
    builders = {
        "from_mask": lambda: jbs.Layout.from_mask(mask, 16),
        "banded": lambda: jbs.layouts.banded(shape, 16, GRID * 9 // 67, GRID * 9 // 67),
        "random": lambda: jbs.layouts.random(key, shape, 16, 0.25),
    }

    def measure() -> dict[str, Any]:
        with channel.alone():
            return {"seconds": timing.batch(builders[name], lambda _: None)}

    channel.attempt(Record(name, JBS), measure)


def rebuild(block: int = 128, density: float = 0.1) -> None:
    _, multiply, (a, b), expected = steps("sparse @ dense", block, density)[0]

    def rebuilding(mask: jax.Array, blocks: jax.Array, b: jax.Array) -> jax.Array:
        return jbs.BlockSparse(blocks, jbs.Layout.from_mask(mask, block, capacity=len(blocks))) @ b

    record(Record(STATIC, JBS), multiply, (a, b), expected)
    record(Record(REBUILT, JBS), rebuilding, (jnp.asarray(a.layout.to_mask()), a.blocks, b), expected)
