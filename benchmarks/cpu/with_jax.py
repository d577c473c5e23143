"""Times the xla backend beside `jnp.matmul` and `jax.nn.dot_product_attention`, in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.ceilings.workloads import DENSE_PRODUCT
from benchmarks.cpu.workloads import ATTENTION, BLOCK, DENSITY, SIZE, TOKENS, WINDOW
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import normal, record
from benchmarks.matmul.with_jax import steps
from benchmarks.matmul.workloads import PRODUCTS


def products(cores: str) -> None:
    a, b = (normal(seed, (SIZE, SIZE), jnp.float32) for seed in (0, 1))
    label = Record(f"{DENSE_PRODUCT}, {cores}", "JAX", amount=2 * SIZE**3)
    record(label, jnp.matmul, (a, b), np.asarray(a) @ np.asarray(b))
    for product in PRODUCTS:
        for label, *rest in steps(product, BLOCK, DENSITY, SIZE, jnp.float32):
            record(label._replace(work=f"{label.work}, {cores}"), *rest)


def attention(cores: str) -> None:
    """Four heads of 64, beside JAX's attention with the same mask."""
    qkv, work = [normal(seed, (1, TOKENS, 4, 64), jnp.float32) for seed in range(3)], f"{ATTENTION}, {cores}"
    masked = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(WINDOW - 1, 0))
    expected = jax.jit(masked)(*qkv)
    record(Record(work, "JAX"), masked, qkv, expected)
    record(Record(work, JBS), functools.partial(jbs.attention, mask=jbs.masks.window(WINDOW - 1)), qkv, expected)


def everything(cores: str) -> None:
    products(cores)
    attention(cores)
