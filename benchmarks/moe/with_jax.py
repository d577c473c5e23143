"""Times `jbs.nn.MoE` in turns with SonicMoE. The balance loss is left unused, since the peer computes none."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jbs
from benchmarks.attention.workloads import PASSES
from benchmarks.harness import channel, timing
from benchmarks.harness.guest import Guest
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import compile_ahead, compiled_contender, normal, reference_jit, relative_error
from benchmarks.moe import workloads
from benchmarks.moe.workloads import (
    CHECKED,
    DECODED_TOKENS,
    DECODING,
    EVEN,
    EXPERTS,
    HIDDEN,
    ROUTINGS,
    SONIC,
    TOKENS,
    TOP_K,
    WIDTH,
)


class Parameters(NamedTuple):
    router: jax.Array
    gate: jax.Array
    up: jax.Array
    down: jax.Array


def parameters_by_routing() -> dict[str, Parameters]:
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    matrices = [normal(seed, (EXPERTS, *shape)) * shape[0] ** -0.5 for seed, shape in enumerate(shapes, 2)]
    return {name: Parameters(jnp.asarray(workloads.router(name), jnp.bfloat16), *matrices) for name in ROUTINGS}


def tokens(count: int) -> jax.Array:
    return normal(0, (count, WIDTH)).at[:, 0].set(1)


@functools.cache
def _layer() -> tuple[Any, Any]:
    """The layer's graph, and the structure of its state."""
    sizes = WIDTH, HIDDEN, EXPERTS, TOP_K
    return nnx.split(nnx.eval_shape(lambda: jbs.nn.MoE(*sizes, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))))


def forward(x: jax.Array, parameters: Parameters) -> jax.Array:
    graph, state = _layer()
    state = jax.tree.map_with_path(lambda path, _: getattr(parameters, path[0].key), state)
    return nnx.merge(graph, state)(x)[0]


def with_gradients(x: jax.Array, parameters: Parameters, cotangent: jax.Array, layer: Any = forward) -> Sequence[Any]:
    """It returns the output too, so that XLA cannot drop work that the peer must do."""
    output, pullback = jax.vjp(layer, x, parameters)
    return output, *pullback(cotangent)


def plain_layer(x: jax.Array, parameters: Parameters) -> jax.Array:
    """Every expert runs on every token."""
    logits = x @ parameters.router
    weights = jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, TOP_K)[0][:, -1:])
    gate, up = (jnp.einsum("td,edh->eth", x, matrix) for matrix in (parameters.gate, parameters.up))
    return jnp.einsum("eth,ehd->td", jax.nn.silu(gate) * up * weights.T[..., None], parameters.down)


def _widened(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), arrays)


@reference_jit
def _logits(x: jax.Array, router: jax.Array) -> jax.Array:
    return jnp.matmul(*_widened((x, router)))


def checked_tokens(logits: np.ndarray, count: int) -> np.ndarray:
    """See `CHECKED`."""
    ranked = np.sort(logits)
    leads = (ranked[:, -TOP_K] - ranked[:, -TOP_K - 1]).reshape(count, -1)
    return np.arange(count) * leads.shape[1] + leads.argmax(1)


@reference_jit
def reference(x: jax.Array, parameters: Parameters, cotangent: jax.Array, rows: jax.Array) -> Sequence[Any]:
    """The results of `with_gradients` for those rows alone, in float32."""
    return with_gradients(*_widened((x[rows], parameters, cotangent[rows])), layer=plain_layer)


def contenders_of(
    works: Sequence[str], programs: Sequence[Any], x: jax.Array, parameters: Parameters, cotangent: jax.Array
) -> list[timing.Contender]:
    """One for each of `PASSES`."""
    rows = checked_tokens(np.asarray(_logits(x, parameters.router)), CHECKED)
    expected, contenders = reference(x, parameters, cotangent, rows), []
    for work, future, has_backward in zip(works, programs, (False, True), strict=True):
        label = Record(work, JBS, amount=workloads.operations(has_backward))
        with channel.reporting(label.key):
            program = future.result()
            if has_backward:
                args = x, parameters, cotangent
                output, of_x, of_parameters = program(x, parameters, jnp.zeros_like(x).at[rows].set(cotangent[rows]))
                error = relative_error((output[rows], of_x[rows], of_parameters), expected)
            else:
                args = x, parameters
                error = relative_error(program(*args)[rows], expected[0])
            contenders.append(compiled_contender(label._replace(error=error), program, args))
    return contenders


def training(is_tuned: bool) -> None:
    """Both routings run the same two programs, and take turns with each other too."""
    sonic = Guest("moe.with_torch.sonic", is_tuned) if channel.torch_python() else None
    x, cotangent, parameters = tokens(TOKENS), normal(1, (TOKENS, WIDTH)), parameters_by_routing()
    programs = [compile_ahead(forward, x, parameters[EVEN]), compile_ahead(with_gradients, x, parameters[EVEN], x)]
    programs[-1].exception()  # The references must not run while XLA autotunes.
    works = {routing: [workloads.work_of(routing, step, is_tuned) for step in PASSES] for routing in ROUTINGS}
    contenders = [c for name in ROUTINGS for c in contenders_of(works[name], programs, x, parameters[name], cotangent)]
    with channel.reporting(f"MoE layer | {SONIC}"):
        contenders += sonic.contenders() if sonic else ()
    for alike in zip(*works.values(), strict=True):
        timing.record_in_turns([c for c in contenders if c.label.work in alike])


def decoding() -> None:
    """The bytes that count are the weights of the experts that some token chose."""
    x, parameters = tokens(DECODED_TOKENS), parameters_by_routing()[EVEN]
    program = compile_ahead(forward, x, parameters).result()
    logits = np.asarray(_logits(x, parameters.router))
    rows, used = checked_tokens(logits, DECODED_TOKENS // 4), len(np.unique(np.argsort(logits)[:, -TOP_K:]))
    expected = reference_jit(lambda *args: plain_layer(*_widened(args)))(x[rows], parameters)
    error = relative_error(program(x, parameters)[rows], expected)
    label = Record(DECODING, JBS, error=error, amount=used * sum(w.nbytes for w in parameters[1:]) // EXPERTS)
    timing.record_in_turns([compiled_contender(label, program, (x, parameters))])
