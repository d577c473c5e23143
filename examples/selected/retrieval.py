"""Trains Native Sparse Attention (NSA) to look up values far back in a sequence, beside a window of the same cost.

    python -m examples.selected.retrieval

Each token is a pair of a key and a value. Some pairs are needles, whose keys occur once, and the rest are distractors.
The last tokens are questions, each of which names a needle's key and must be answered with its value.
It needs Flax and Optax.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jbs
from jbs.nn import NativeSparseAttention

LENGTH, NEEDLES, DISTRACTOR_KEYS, VALUES = 256, 32, 8, 16  # There is a question for each needle.
FEATURES = 48
BLOCK, NUM_BLOCKS, NSA_WINDOW = 8, 5, 8
# The window sees as many keys as NSA's three branches do together, counting each summary as a key.
WINDOW = LENGTH // BLOCK + NUM_BLOCKS * BLOCK + NSA_WINDOW
# Needles lie among this many first tokens. The models have one layer, so no question's window reaches them.
FAR = LENGTH - NEEDLES - WINDOW
STEPS, BATCH, HELD_OUT = 700, 16, 128


class Batch(NamedTuple):
    keys: np.ndarray  # [sequences, LENGTH]
    values: np.ndarray  # [sequences, LENGTH], where a question has the extra value `VALUES`
    answers: np.ndarray  # [sequences, NEEDLES]


class Accuracies(NamedTuple):
    nsa: float
    forced_blocks: float  # of the trained NSA model, when it selects only the blocks that it always does
    window: float


def sample(rng: np.random.Generator, sequences: int) -> Batch:
    keys = NEEDLES + rng.integers(DISTRACTOR_KEYS, size=(sequences, LENGTH))
    values = rng.integers(VALUES, size=(sequences, LENGTH))
    needles = rng.random((sequences, NEEDLES)).argsort()
    places = rng.random((sequences, FAR)).argsort()[:, :NEEDLES]
    np.put_along_axis(keys, places, needles, -1)
    keys[:, -NEEDLES:], values[:, -NEEDLES:] = needles, VALUES
    return Batch(keys, values, np.take_along_axis(values, places, -1))


def sparse_attention(rngs: nnx.Rngs) -> NativeSparseAttention:
    """It has one head, and always selects the first block and the token's own."""
    return NativeSparseAttention(
        FEATURES,
        num_heads=1,
        num_kv_heads=1,
        head_dim=FEATURES,
        block=BLOCK,
        num_blocks=NUM_BLOCKS,
        window=NSA_WINDOW,
        stride=BLOCK,
        span=BLOCK,
        local=1,
        rngs=rngs,
    )


class WindowAttention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.qkv = nnx.LinearGeneral(FEATURES, (3, FEATURES), use_bias=False, rngs=rngs)
        self.out = nnx.Linear(FEATURES, FEATURES, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(x), 3, axis=-2)
        return self.out(jbs.attention(q, k, v, jbs.masks.window(WINDOW - 1))[..., 0, :])


class Model(nnx.Module):
    def __init__(self, attention: Callable[[nnx.Rngs], Any], rngs: nnx.Rngs) -> None:
        init = jax.nn.initializers.normal(0.3)
        self.keys = nnx.Embed(NEEDLES + DISTRACTOR_KEYS, FEATURES, embedding_init=init, rngs=rngs)
        self.values = nnx.Embed(VALUES + 1, FEATURES, embedding_init=init, rngs=rngs)
        self.attention = attention(rngs)
        self.logits = nnx.Linear(FEATURES, VALUES, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        """The logits of the answers."""
        x = self.keys(jnp.asarray(batch.keys)) + self.values(jnp.asarray(batch.values))
        return self.logits(self.attention(x)[:, -NEEDLES:])


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, batch: Batch) -> None:
    def loss(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.answers).mean()

    optimizer.update(model, nnx.grad(loss)(model))


@nnx.jit
def accuracy(model: Model, batch: Batch) -> jax.Array:
    return (model(batch).argmax(-1) == batch.answers).mean()


def is_compression(parameters: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "compress" in jax.tree_util.keystr(path), parameters)


def trained(attention: Callable[[nnx.Rngs], Any], seed: int) -> Model:
    model, rng = Model(attention, nnx.Rngs(seed)), np.random.default_rng(seed)
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, 20, STEPS, 1e-3), b2=0.99)
    # At this high rate, noise would swamp the means that NSA's summaries start as, before they could guide the choice.
    optimizer = nnx.Optimizer(model, optax.chain(adam, optax.masked(optax.scale(0.02), is_compression)), wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, optimizer, sample(rng, BATCH))
    return model


def compare(seed: int) -> Accuracies:
    """Trains both models on the same sequences, and tests them on new ones."""
    held_out = sample(np.random.default_rng([seed, 1]), HELD_OUT)
    nsa, window = trained(sparse_attention, seed), trained(WindowAttention, seed)
    forced = nnx.clone(nsa)
    forced.attention.num_blocks = nsa.attention.first + nsa.attention.local
    return Accuracies(*(float(accuracy(model, held_out)) for model in (nsa, forced, window)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.selected.retrieval", description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="for the parameters and the data (default: %(default)s)")
    seed = parser.parse_args().seed
    if seed < 0:
        parser.error(f"argument --seed: must not be negative, got {seed}")
    print(f"Training two models for {STEPS} steps each. A token sees at most {WINDOW} of {LENGTH} keys.", flush=True)
    found = compare(seed)
    rows = {
        "NSA": found.nsa,
        "NSA with only its forced blocks": found.forced_blocks,
        "Sliding window": found.window,
        "Chance": 1 / VALUES,
    }
    print(f"Accuracy on {HELD_OUT * NEEDLES:,} held-out questions:")
    for name, share in rows.items():
        print(f"  {name:<32}{share:>7.1%}")


if __name__ == "__main__":
    main()
