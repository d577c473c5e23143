"""The models' sizes, random weights and batches. Their layers are those of `examples/llama/`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention.workloads import document_ids
from benchmarks.harness.jobs import sized
from examples.llama import packed
from examples.llama.model import Config, Weights, layer_shapes

EXPERTS, TOP_K = sized((128, 8), (4, 2))


def _config(*sizes: int, tied: bool) -> Config:
    sizes = sized(sizes, (512, 128, 64, 2, 4, 2, 32))
    frequencies = 500_000.0 ** -np.linspace(0, 1, sizes[-1] // 2, endpoint=False)
    return Config(*sizes, context=2**17, norm_epsilon=1e-5, rope_frequencies=tuple(frequencies.tolist()), tied=tied)


LLAMA_1B = _config(128_256, 2048, 8192, 16, 32, 8, 64, tied=True)
QWEN3_MOE = _config(151_936, 2048, 768, 4, 32, 4, 128, tied=False)


def random_weights(config: Config, dtype: jnp.dtype, has_experts: bool = False) -> Weights:
    """Every product keeps the size of its input, so that a wrong attention or expert changes the gradients."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 16))

    def draw(shape: tuple[int, ...], inputs: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, dtype) * inputs**-0.5

    def stacked(name: str, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones((config.layers, *shape), dtype)
        is_expert = has_experts and name in ("gate", "up", "down")
        return draw((config.layers, *((EXPERTS, *shape[::-1]) if is_expert else shape)), shape[1])

    shapes = layer_shapes(config) | ({"router": (EXPERTS, config.width)} if has_experts else {})
    table = functools.partial(draw, (config.vocabulary, config.width))
    tables = {"embedding": table(config.width)} if config.tied else {"embedding": table(1), "head": table(config.width)}
    layers = {name: stacked(name, shape) for name, shape in shapes.items()}
    return tables | {"norm": jnp.ones(config.width, dtype), "layers": layers}


def documents(config: Config, size: int) -> packed.Batch:
    batch, at, rng = packed.empty_batch(size), 0, np.random.default_rng(0)
    for length in np.bincount(document_ids(size)):
        tokens = rng.integers(config.vocabulary, size=length + 1)
        at = packed.append(batch, at, tokens[:-1], tokens[1:])
    return batch
