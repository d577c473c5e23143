"""A Flax transformer and its training step on packed documents, with jbs's attention or with cuDNN's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jbs
from benchmarks.attention.workloads import document_ids
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS
from benchmarks.harness.with_jax import cudnn_attention
from benchmarks.models.workloads import CAUSAL_MASK, MASK_ALONE, Variant

LAYERS, WIDTH, TOKENS, VOCABULARY = sized((12, 1024, 32_768, 32_768), (1, 256, 128, 128))
BFLOAT16 = {"dtype": jnp.bfloat16}  # The parameters and Adam's state are float32.
SAVE_ATTENTION = jax.checkpoint_policies.save_only_these_names("jbs.attention")


def on_cudnn(is_told: bool, query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, **_: Any) -> Any:
    """The mask is causal already. Told so, cuDNN skips the tiles above the diagonal."""
    return cudnn_attention(query, key, value, mask=mask, is_causal=is_told)


def dense_mask(ids: jax.Array) -> jax.Array:
    return jnp.tril(ids[:, None, :, None] == ids[:, None, None, :])


# The attention function, and its mask as a function of the documents' ids.
ATTENTIONS = {
    JBS: (jbs.nn.attention_fn(jbs.masks.causal()), jbs.masks.segments),
    MASK_ALONE: (functools.partial(on_cudnn, False), dense_mask),
    CAUSAL_MASK: (functools.partial(on_cudnn, True), dense_mask),
}


class Block(nnx.Module):
    def __init__(self, heads: int, attend: Callable[..., jax.Array], rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs, **BFLOAT16) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(heads, WIDTH, attention_fn=attend, decode=False, rngs=rngs, **BFLOAT16)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs, **BFLOAT16)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs, **BFLOAT16)

    def __call__(self, x: jax.Array, mask: Any) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=mask)
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, variant: Variant, rngs: nnx.Rngs) -> None:
        self.checkpoints, self.scans = variant.checkpoints, variant.scans
        self.policy = SAVE_ATTENTION if variant.saves_attention else None
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs, **BFLOAT16)
        blocks = [Block(variant.heads, ATTENTIONS[variant.attention][0], rngs) for _ in range(LAYERS)]
        self.blocks = jax.tree.map(lambda *each: jnp.stack(each), *blocks) if self.scans else nnx.List(blocks)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs, **BFLOAT16)

    def __call__(self, tokens: jax.Array, mask: Any) -> jax.Array:
        def plain(x: jax.Array, block: Block) -> jax.Array:
            return block(x, mask)

        x, layer = self.embed(tokens), nnx.remat(plain, policy=self.policy) if self.checkpoints else plain
        if self.scans:
            return self.norm(nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks))
        for block in self.blocks:
            x = layer(x, block)
        return self.norm(x)


def _build(variant: Variant) -> tuple[Transformer, nnx.Optimizer]:
    model = Transformer(variant, nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)


def initial_state(variant: Variant) -> list[jax.Array]:
    return jax.tree.leaves(nnx.state(_build(variant)))


def batch() -> tuple[jax.Array, jax.Array]:
    """The tokens, and their documents' ids."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, TOKENS + 1))
    return jnp.asarray(tokens), jnp.asarray(document_ids(TOKENS))[None]


def lowered_step(variant: Variant) -> jax.stages.Lowered:
    """From the state, which it takes over, and the batch, to the next state and each token's loss."""
    graph, abstract = nnx.split(nnx.eval_shape(lambda: _build(variant)))
    leaves, structure = jax.tree.flatten(abstract)
    mask_of = ATTENTIONS[variant.attention][1]

    def step(state: list[jax.Array], tokens: jax.Array, ids: jax.Array) -> Any:
        def loss(model: Transformer) -> tuple[jax.Array, jax.Array]:
            logits = model.embed.attend(model(tokens[:, :-1], mask_of(ids)))
            losses = -jbs.selective_log_softmax(logits, tokens[:, 1:], dtype=jnp.float32)
            return losses.mean(), losses

        model, optimizer = nnx.merge(graph, jax.tree.unflatten(structure, state))
        gradients, losses = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        return jax.tree.leaves(nnx.state((model, optimizer))), losses

    return jax.jit(step, donate_argnums=0).lower(leaves, *batch())
