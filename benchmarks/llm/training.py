"""A step of AdamW on packed documents, on jbs or on one of its peers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jbs
from benchmarks.harness.results import JBS
from benchmarks.llm import models, plain_jax
from benchmarks.llm.workloads import DENSE_MASK, LLAMA, MOE, PADDED_EXPERTS, RAGGED_DOT, SCANNED, UNROLLED
from examples.llama import model, packed
from examples.llama.model import Weights

OPTIMIZER = optax.adamw(1e-5)
# The experts' weights and moments are bfloat16, so that the peers fit in 80 GB too.
MODELS = {LLAMA: (models.LLAMA_1B, jnp.float32), MOE: (models.QWEN3_MOE, jnp.bfloat16)}
EXPERTS = {JBS: jbs.moe, PADDED_EXPERTS: plain_jax.padded_experts, RAGGED_DOT: plain_jax.ragged_experts}
# The example's policy, extended to cuDNN's attention. Its results have no name, so this goes by the primitive.
SAVE_ATTENTION = jax.checkpoint_policies.save_from_both_policies(
    packed.SAVE_ATTENTION, lambda primitive, *_, **__: primitive.name == "dot_product_attention_fwd_wrapper"
)


class Program(NamedTuple):
    model: str
    layers: str
    library: str
    saves_attention: bool = True  # if the layers are checkpointed


@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_state(name: str, layers: str) -> Any:
    weights = models.random_weights(*MODELS[name], has_experts=name == MOE)
    weights = model.unstacked(weights) if layers == UNROLLED else weights
    return weights, OPTIMIZER.init(weights)


def _mixture(library: str, w: Weights, x: jax.Array) -> jax.Array:
    logits, experts = jax.lax.top_k(jnp.matmul(x, w["router"].T, preferred_element_type=jnp.float32), models.TOP_K)
    return EXPERTS[library](x, experts, jax.nn.softmax(logits), w["gate"], w["up"], w["down"])


def _hidden_states(program: Program, weights: Weights, batch: packed.Batch, attend: Any) -> jax.Array:
    config, dtype = MODELS[program.model][0], jnp.bfloat16
    feed_forward = functools.partial(_mixture, program.library) if program.model == MOE else model.mlp
    if program.layers == SCANNED:
        policy = SAVE_ATTENTION if program.saves_attention else jax.checkpoint_policies.nothing_saveable
        return packed.hidden_states(config, weights, batch, attend, dtype, policy=policy, feed_forward=feed_forward)
    x, rotation = weights["embedding"][batch.tokens].astype(dtype), model.rotation_at(config, batch.positions)
    for w in model.cast(weights["layers"], dtype):
        x = model.after_attention(config, w, x, attend(*model.before_attention(config, w, x, rotation)), feed_forward)
    return model.rms_norm(x, weights["norm"], config.norm_epsilon)


def _loss(program: Program, padded_shape: tuple[int, int], weights: Weights, batch: packed.Batch) -> jax.Array:
    head = model.head(MODELS[program.model][0], weights).astype(jnp.bfloat16)
    if program.library == JBS:
        hidden = _hidden_states(program, weights, batch, packed.attention_within_documents(batch))
        return jbs.linear_cross_entropy(hidden, head, batch.labels, transpose_weight=True)
    is_dense = program.library == DENSE_MASK
    attend = plain_jax.dense_mask(batch) if is_dense else plain_jax.padded_documents(batch, padded_shape)
    return plain_jax.cross_entropy(_hidden_states(program, weights, batch, attend), head, batch.labels)


def lowered_step(program: Program, batch: packed.Batch) -> jax.stages.Lowered:
    """From the state, which it takes over, and a batch, to the next state and what to check.

    That is the loss and the gradients of the norms' gains, which depend on every layer's backward pass.
    """
    loss = functools.partial(_loss, program, plain_jax.padded_shape(batch))

    def step(state: Any, batch: packed.Batch) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = OPTIMIZER.update(gradients, state[1], state[0])
        layers = (gradients if program.layers == UNROLLED else model.unstacked(gradients))["layers"]
        checked = value, *(jnp.stack([w[name] for w in layers]) for name in ("attention_norm", "mlp_norm"))
        return (optax.apply_updates(state[0], updates), moments), checked

    return jax.jit(step, donate_argnums=0).lower(initial_state.eval_shape(*program[:2]), batch)
