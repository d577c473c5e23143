"""A step of AdamW on packed documents, on jbs or on one of its peers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jbs
from benchmarks.harness.results import JBS
from benchmarks.llm import models, plain_jax
from benchmarks.llm.workloads import DENSE_MASK, LLAMA, MOE, PADDED_EXPERTS, RAGGED_DOT, SAVING
from examples.llama import model, packed
from examples.llama.model import Weights

OPTIMIZER = optax.adamw(1e-5)
# The experts' weights and moments are bfloat16, so that the peers fit in 80 GB too.
MODELS = {LLAMA: (models.LLAMA_1B, jnp.float32), MOE: (models.QWEN3_MOE, jnp.bfloat16)}
EXPERTS = {JBS: jbs.moe, PADDED_EXPERTS: plain_jax.padded_experts, RAGGED_DOT: plain_jax.ragged_experts}


class Program(NamedTuple):
    model: str
    library: str
    keeps: str | None  # With None, the backward pass keeps only each layer's input.


@functools.partial(jax.jit, static_argnums=0)
def initial_state(name: str) -> Any:
    weights = models.random_weights(*MODELS[name], has_experts=name == MOE)
    return weights, OPTIMIZER.init(weights)


def _mixture(library: str, w: Weights, x: jax.Array) -> jax.Array:
    logits, experts = jax.lax.top_k(jnp.matmul(x, w["router"].T, preferred_element_type=jnp.float32), models.TOP_K)
    return EXPERTS[library](x, experts, jax.nn.softmax(logits), w["gate"], w["up"], w["down"])


def _policy(keeps: str | None) -> Callable[..., bool]:
    """The example's policies, extended to cuDNN's attention. Its results have no name, so this goes by primitive."""
    if keeps is None:
        return jax.checkpoint_policies.nothing_saveable
    return jax.checkpoint_policies.save_from_both_policies(
        packed.SAVE_PRODUCTS if keeps == SAVING else packed.SAVE_ATTENTION,
        lambda primitive, *_, **__: primitive.name == "dot_product_attention_fwd_wrapper",
    )


def _loss(program: Program, padded_shape: tuple[int, int], weights: Weights, batch: packed.Batch) -> jax.Array:
    config, policy = MODELS[program.model][0], _policy(program.keeps)
    feed_forward = functools.partial(_mixture, program.library) if program.model == MOE else model.mlp
    options = {"dtype": jnp.bfloat16, "policy": policy, "feed_forward": feed_forward}
    if program.library == JBS:
        return packed.loss(config, weights, batch, **options)
    is_dense = program.library == DENSE_MASK
    attend = plain_jax.dense_mask(batch) if is_dense else plain_jax.padded_documents(batch, padded_shape)
    hidden = packed.hidden_states(config, weights, batch, attend, **options)
    return plain_jax.cross_entropy(hidden, model.head(config, weights).astype(hidden.dtype), batch.labels)


def lowered_step(program: Program, batch: packed.Batch) -> jax.stages.Lowered:
    """From the state, which it takes over, and a batch, to the next state and what to check.

    That is the loss and the gradients of the norms' gains, which depend on every layer's backward pass.
    """
    loss = functools.partial(_loss, program, plain_jax.padded_shape(batch))

    def step(state: Any, batch: packed.Batch) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = OPTIMIZER.update(gradients, state[1], state[0])
        checked = value, gradients["layers"]["attention_norm"], gradients["layers"]["mlp_norm"]
        return (optax.apply_updates(state[0], updates), moments), checked

    return jax.jit(step, donate_argnums=0).lower(initial_state.eval_shape(program.model), batch)
