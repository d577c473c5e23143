"""Times a training step of one Flax transformer on packed documents, with jbs's attention and with cuDNN's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jbs
from benchmarks.attention.workloads import document_ids
from benchmarks.common import Record, measure
from benchmarks.jax_side import relative_error
from benchmarks.models.workloads import TRANSFORMER

LAYERS, WIDTH, TOKENS, VOCABULARY = 12, 1024, 32_768, 32_768
BFLOAT16 = {"dtype": jnp.bfloat16}  # The parameters and Adam's state are float32.


@dataclasses.dataclass(frozen=True)
class Form:
    attend: Callable[..., jax.Array]
    mask_of: Callable[[jax.Array], Any]  # from the documents' ids
    scans: bool = False  # over the layers
    checkpoints: bool = False  # each layer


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
    def __init__(self, heads: int, form: Form, rngs: nnx.Rngs) -> None:
        self.form = form
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs, **BFLOAT16)
        blocks = [Block(heads, form.attend, rngs) for _ in range(LAYERS)]
        self.blocks = jax.tree.map(lambda *each: jnp.stack(each), *blocks) if form.scans else nnx.List(blocks)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs, **BFLOAT16)

    def __call__(self, tokens: jax.Array, mask: Any) -> jax.Array:
        def plain(x: jax.Array, block: Block) -> jax.Array:
            return block(x, mask)

        x, layer = self.embed(tokens), nnx.remat(plain) if self.form.checkpoints else plain
        if self.form.scans:
            return self.norm(nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks))
        for block in self.blocks:
            x = layer(x, block)
        return self.norm(x)


def on_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, **_: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")


def on_causal_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array, **_: Any) -> jax.Array:
    """The mask is causal already. Told so, cuDNN skips the tiles above the diagonal."""
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, implementation="cudnn")


def dense_mask(ids: jax.Array) -> jax.Array:
    return jnp.tril(ids[:, None, :, None] == ids[:, None, None, :])


ON_JBS = jbs.nn.attention_fn(jbs.masks.causal()), jbs.masks.segments
FORMS = {
    "jbs": Form(*ON_JBS),
    "jbs, layers scanned": Form(*ON_JBS, scans=True),
    "jbs, layers checkpointed": Form(*ON_JBS, checkpoints=True),
    "jbs, layers checkpointed and scanned": Form(*ON_JBS, scans=True, checkpoints=True),
    "cuDNN, mask alone": Form(on_cudnn, dense_mask),
    "cuDNN, mask and is_causal": Form(on_causal_cudnn, dense_mask),
    "cuDNN, mask and is_causal, layers scanned": Form(on_causal_cudnn, dense_mask, scans=True),
}


def time(library: str, heads: int, expected: jax.Array | None) -> jax.Array:
    """Returns the first step's loss for each token, which must agree with another form's."""
    form = FORMS[library]
    model = Transformer(heads, form, nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)))
    tokens = jnp.asarray(np.random.default_rng(0).integers(VOCABULARY, size=(1, TOKENS + 1)))
    ids, firsts = jnp.asarray(document_ids(TOKENS))[None], []

    def step(state: Any, tokens: jax.Array, ids: jax.Array) -> Any:
        def loss(model: Transformer) -> tuple[jax.Array, jax.Array]:
            logits = model.embed.attend(model(tokens[:, :-1], form.mask_of(ids)))
            losses = -jbs.selective_log_softmax(logits, tokens[:, 1:], dtype=jnp.float32)
            return losses.mean(), losses

        model, optimizer = nnx.merge(graph, state)
        gradients, losses = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), losses

    compiled = jax.jit(step, donate_argnums=0).lower(state, tokens, ids).compile()

    def call() -> jax.Array:
        nonlocal state
        state, losses = compiled(state, tokens, ids)
        firsts.append(losses)
        return losses

    _, seconds, first = measure(call, jax.block_until_ready, batches=3)
    memory, expected = compiled.memory_analysis(), firsts[0] if expected is None else expected
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    facts = {"temporaries": memory.temp_size_in_bytes, "peak": peak + memory.temp_size_in_bytes}
    Record(library, f"{TRANSFORMER}, {heads}", seconds, first, relative_error(firsts[0], expected), **facts).emit()
    return expected


def workload(heads: int) -> None:
    expected = None
    for library in FORMS:
        expected = time(library, heads, expected)
