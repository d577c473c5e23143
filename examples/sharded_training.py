"""Trains a small language model with its batch, its sequences, its experts and its vocabulary all sharded.

JAX_NUM_CPU_DEVICES=8 python -m examples.sharded_training
"""

import argparse
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import jbs

P = jax.P
AXES = "data", "sequence", "expert"
TOKENS = P(("data", "expert"), "sequence")  # Outside the experts, their axis divides the batch too.
BATCH, LENGTH, VOCABULARY, WIDTH, HEADS, EXPERTS = 8, 64, 32, 32, 2, 8
IGNORED = -100


class Batch(NamedTuple):
    """Each array is `[BATCH, LENGTH]`, with its tokens in zigzag order."""

    tokens: jax.Array
    labels: jax.Array
    documents: jax.Array
    positions: jax.Array


def attend(q: jax.Array, k: jax.Array, v: jax.Array, batch: Batch) -> jax.Array:
    return jbs.ring_attention(
        q,
        k,
        v,
        axis_name="sequence",
        positions=batch.positions,
        segment_ids=batch.documents,
        is_causal=True,
        alibi_slopes=2.0 ** -np.arange(HEADS),
    )


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)
        by_expert = {"out_sharding": ("expert", None, None)}
        self.experts = jbs.nn.MoE(WIDTH, WIDTH, EXPERTS, top_k=2, kernel_metadata=by_expert, rngs=rngs)

    def __call__(self, x: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        qkv = self.qkv(self.norms[0](x))
        on_each_device = jax.shard_map(attend, in_specs=TOKENS, out_specs=TOKENS)
        x += self.out(on_each_device(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], batch))
        y, balance = self.experts(self.norms[1](x))
        return x + y, balance


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(rngs.normal((VOCABULARY, WIDTH)))
        self.layer, self.norm = Layer(rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Param(rngs.normal((WIDTH, VOCABULARY)) / math.sqrt(WIDTH), out_sharding=(None, "expert"))

    def loss(self, batch: Batch) -> jax.Array:
        x, balance = self.layer(self.embedding[...].at[batch.tokens].get(out_sharding=TOKENS), batch)
        # The devices that divide the vocabulary need the same tokens.
        hidden, labels = jax.reshard((self.norm(x), batch.labels), P("data", "sequence"))
        return jbs.linear_cross_entropy(hidden, self.head[...], labels) + 0.01 * balance


def batches(devices: int) -> Iterator[Batch]:
    """Packed documents, each of which counts in steps of its own size. `devices` is their number along a sequence."""
    rng, order = np.random.default_rng(0), jbs.zigzag(LENGTH, devices)
    while True:
        documents = np.cumsum(rng.random((BATCH, LENGTH + 1)) < 0.05, axis=1)
        strides = np.take_along_axis(rng.integers(1, 4, (BATCH, LENGTH + 2)), documents, axis=1)
        tokens = np.cumsum(strides, axis=1) % VOCABULARY
        labels = np.where(documents[:, 1:] == documents[:, :-1], tokens[:, 1:], IGNORED)
        positions = np.broadcast_to(np.arange(LENGTH), labels.shape)
        yield Batch(*(jax.device_put(x[:, order], TOKENS) for x in (tokens, labels, documents, positions)))


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer[Model], batch: Batch) -> jax.Array:
    loss, gradients = nnx.value_and_grad(Model.loss)(model, batch)
    optimizer.update(model, gradients)
    return loss


def train(shape: tuple[int, ...], steps: int) -> tuple[Model, list[float]]:
    """Returns the model, and the loss at each step, on a mesh with so many devices along `AXES`."""
    with jax.set_mesh(jax.make_mesh(shape, AXES)):
        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.5, momentum=0.9), wrt=nnx.Param)
        data = batches(shape[1])
        return model, [float(step(model, optimizer, next(data))) for _ in range(steps)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [2 if jax.device_count() >= count else 1 for count in (8, 2, 4)]
    parser.add_argument("--mesh", type=int, nargs=3, default=default, metavar=AXES, help="devices along each axis")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args(arguments)
    for number, loss in enumerate(train(tuple(options.mesh), options.steps)[1], 1):
        print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
