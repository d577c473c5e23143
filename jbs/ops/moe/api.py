"""The public `moe`: runs each token through its experts, and sums their weighted outputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike

from jbs.base import checks, sharding
from jbs.base.checks import Shape
from jbs.base.sharding import AxisName, MeshAxes
from jbs.core import backends
from jbs.core.operand import Operand, Stack, Vectors
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.expressions.program import Program
from jbs.expressions.tracing import bound_arguments
from jbs.ops.embedding.operations import ABSENT, Lookup
from jbs.ops.logits import arguments
from jbs.ops.moe.activation import Activation, program_of, refuse_closure_on_explicit_axes, refuse_reductions
from jbs.ops.moe.exchange import Exchange
from jbs.ops.moe.operations import Experts
from jbs.ops.moe.products import Dispatch
from jbs.ops.moe.routing import Routing, bags_of, route
from jbs.ops.moe.sort import is_expert
from jbs.ops.ragged_dot.operations import RaggedDot
from jbs.sparse.targets import as_int32


class _Layers(NamedTuple):
    """The experts' matrices, or their biases. Any but the matrices `up` and `down` may be None."""

    gate: Any
    up: Any
    down: Any


def default_activation(*products: jax.Array) -> jax.Array:
    """`silu(g) * u`, or `silu(u)` for an expert without a gate."""
    return math.prod(products[1:], start=jax.nn.silu(products[0]))


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    gate: ArrayLike | None,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Callable[..., jax.Array] | None = None,
    biases: Sequence[ArrayLike | None] | None = None,
    precision: PrecisionLike = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Runs each token through its experts, and returns the weighted sum of their outputs. No token is dropped.

    Expert `e` computes `activation(x @ gate[e], x @ up[e]) @ down[e]`. Products and sums accumulate in float32, always
    in the same order.

    Args:
        x: The `[..., D]` tokens, in float32, bfloat16 or float16.
        experts: `[..., k]` integers. One that is out of range, such as -1, takes no work and adds nothing.
        weights: `[..., k]`: the weight of each of those experts.
        gate: `[E, D, N]`, in the dtype of `x`, or None for experts with no gate.
        up: `[E, D, N]`, in the same dtype.
        down: `[E, N, D]`, in the same dtype.
        activation: An elementwise `jax.numpy` function of the two float32 products, by default `silu(g) * u`. With no
            gate it takes `u` alone, and is `silu` by default. It runs inside the first product's kernel, unless it
            closes over arrays, has a custom derivative other than ReLU's, or cannot be compiled.
        biases: One array or None for each of `gate`, `up` and `down`: `[E, N]`, `[E, N]` and `[E, D]`.
        precision: For float32, as in `jnp.matmul`.
        axis_name: Inside `jax.shard_map`, the mesh axis along which each device has its own tokens and a run of the
            experts. `experts` then counts those of all the devices, and tokens travel to their experts and back.

    Returns:
        `[..., D]`, in the dtype of `x`.

    Example:
        >>> up, down = jnp.ones((2, 1, 1)), jnp.array([[[10.0]], [[100.0]]])
        >>> experts, weights = jnp.array([[0, 1], [1, -1]]), jnp.full((2, 2), 0.5)
        >>> jbs.moe(jnp.ones((2, 1)), experts, weights, None, up, down, activation=jax.nn.relu).tolist()
        [[55.0], [50.0]]
    """
    x = checks.dense_array("x", x, min_ndim=1)
    x, matrices = _checked_matrices(x, _Layers(gate, up, down))
    biases = _checked_biases(biases, matrices)
    axes = sharding.named_axes(axis_name)
    count = checks.count("the number of experts", len(matrices.up) * jax.lax.axis_size(axes), checks.MAX_EXTENT - 1)
    experts, weights = arguments.classes("experts", experts, count), checks.dense_array("weights", weights)
    if experts.ndim == 0 or experts.shape[:-1] != x.shape[:-1] or weights.shape != experts.shape:
        raise ValueError(
            f"experts and weights must both be [..., k] for x of shape {x.shape}, "
            f"got shapes {experts.shape} and {weights.shape}"
        )
    checks.real("weights", weights.dtype, or_bool=True)
    checks.count("the size of experts", experts.size)
    activation = _checked_activation(activation, ("u",) if gate is None else ("g", "u"))
    if 0 in (x.size, experts.size, len(matrices.up)):
        return jnp.zeros_like(x)
    program = program_of(activation, 1 + (gate is not None))
    operation = Dispatch(backends.choice(), resolve_precision(precision))
    arrays = x, as_int32(experts), weights, (matrices, biases)
    run, division = _division(x, matrices, axes)
    if program is None:
        if run is _on_explicit_axes or (run is _on_shards and checks.is_traced(arrays)):
            refuse_closure_on_explicit_axes(activation, 1 + (gate is not None))
        return run(*arrays, division, operation, activation)
    return _COMPILED[run](*arrays, division, operation, program)


def _division(x: jax.Array, matrices: _Layers, axes: MeshAxes) -> tuple[Callable[..., jax.Array], Any]:
    """The function for this way of dividing the work among devices, and its argument that describes the way."""
    mesh, of_tokens = sharding.explicit_mesh(matrices), set().union(*sharding.spec_of(x)[:-1])
    named = [axis for w in jax.tree.leaves(matrices) for axis in sharding.spec_of(w)[0]]
    if not (owners := tuple(axis for axis in dict.fromkeys(named) if mesh.shape[axis] > 1)):
        return (_exchanged, axes) if axes else (_on_shards, sharding.parts_of(x)[:-1])
    if axes or not of_tokens.issuperset(owners):
        raise ValueError(
            f"the experts are sharded over {', '.join(map(repr, owners))}, so the tokens must be too, with no "
            f"axis_name. Got x as {jax.typeof(x).str_short()}: use jax.reshard to shard it or to gather the experts"
        )
    return _on_explicit_axes, owners


def _checked_matrices(x: jax.Array, given: _Layers) -> tuple[jax.Array, _Layers]:
    named = {name: w for name, w in given._asdict().items() if w is not None or name != "gate"}
    named = {name: checks.dense_array(name, w) for name, w in named.items()}
    x, *matrices = checks.floats_of_one_dtype(x=x, **named)
    shape = named["up"].shape
    if len(shape) != 3 or shape[1] != x.shape[-1]:
        raise ValueError(f"up must be [E, {x.shape[-1]}, N] for x of shape {x.shape}, got shape {shape}")
    checks.count("the longest axis of up", max(shape), checks.MAX_EXTENT - 1)
    for name, w in named.items():
        if w.shape != (expected := (shape[0], shape[2], shape[1]) if name == "down" else shape):
            raise ValueError(f"{name} must have shape {expected} to match up {shape}, got {w.shape}")
    return x, _Layers(None, *matrices) if given.gate is None else _Layers(*matrices)


def _checked_biases(biases: Any, matrices: _Layers) -> _Layers:
    biases = (None,) * 3 if biases is None else biases
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        raise TypeError("biases must be a tuple of three, with an array or None for each of gate, up and down")
    checked = []
    for name, bias, w in zip(_Layers._fields, biases, matrices, strict=True):
        if bias is not None:
            if w is None:
                raise ValueError("biases[0] must be None, since gate is None")
            bias = checks.dense_array(f"{name}'s entry of biases", bias)
            checks.floating(f"{name}'s entry of biases", bias.dtype)
            if bias.shape != w.shape[::2]:
                raise ValueError(f"{name}'s entry of biases must have shape {w.shape[::2]}, got {bias.shape}")
        checked.append(bias)
    return _Layers(*checked)


def _checked_activation(activation: Any, names: tuple[str, ...]) -> Callable[..., jax.Array]:
    if activation is None:
        return default_activation
    bound = bound_arguments("activation", activation, names)
    # `jax.nn.gelu`, for one, would take `u` as an option.
    for name in list(bound.arguments)[1:]:
        if isinstance(bound.signature.parameters[name].default, bool | int | float):
            raise TypeError(
                f"activation must be a function of (g, u), but its second parameter is the option {name}: "
                "try lambda g, u: f(g) * u"
            )
    refuse_reductions(activation, len(names))
    return activation


@sharding.batched(1, 1, 1, sharding.UNBATCHED)
def _on_shards(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    parameters: tuple[_Layers, _Layers],
    shards: Shape,
    operation: Dispatch,
    activation: Program | Callable[..., jax.Array],
) -> jax.Array:
    """`shards` says into how many pieces devices may divide each token axis. Each shard is sorted on its own."""
    rank = len(shards)
    sizes = tuple(size // count for size, count in zip(x.shape, shards, strict=False))
    split_shape = tuple(size for pair in zip(shards, sizes, strict=True) for size in pair)

    def split_into_shards(tokens: jax.Array) -> jax.Array:
        tokens = jnp.moveaxis(tokens.reshape(*split_shape, tokens.shape[-1]), range(0, 2 * rank, 2), range(rank))
        return tokens.reshape(*shards, math.prod(sizes), tokens.shape[-1])

    tokens, experts, weights = map(split_into_shards, sharding.varying_alike(x, experts, weights))
    y = _on_device(operation, activation, tokens, experts, weights, parameters)
    return jnp.moveaxis(y.reshape(*shards, *sizes, x.shape[-1]), range(rank), range(0, 2 * rank, 2)).reshape(x.shape)


def _exchanged(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    parameters: tuple[_Layers, _Layers],
    axes: MeshAxes,
    operation: Dispatch,
    activation: Program | Callable[..., jax.Array],
) -> jax.Array:
    local = functools.partial(_on_device, operation, activation)
    tokens, experts, weights = (jax.lax.collapse(each[None], 0, -1) for each in (x, experts, weights))
    exchange = Exchange(operation.backend, axes, len(parameters[0].up), local)
    return exchange(tokens, experts, weights.astype(jnp.float32), parameters).reshape(x.shape)


def _on_explicit_axes(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    parameters: tuple[_Layers, _Layers],
    axes: MeshAxes,
    operation: Dispatch,
    activation: Program | Callable[..., jax.Array],
) -> jax.Array:
    """`_exchanged`, in a `shard_map` of its own."""
    tokens = sharding.spec_of(x)[:-1]
    own = functools.partial(_exchanged, axes=axes, operation=operation, activation=activation)
    mapped = sharding.on_each_device(own, sharding.explicit_mesh(x), [tokens] * 3 + [(axes,)], jax.P(*tokens))
    return mapped(x, experts, weights, parameters)


_COMPILED = {run: jax.jit(run, static_argnums=(4, 5, 6)) for run in (_on_shards, _exchanged, _on_explicit_axes)}


def _on_device(
    operation: Dispatch,
    activation: Program | Callable[..., jax.Array],
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    parameters: tuple[_Layers, _Layers],
    capacity: int | None = None,
) -> jax.Array:
    """Each `[T, D]` matrix of `x` is sorted on its own. `capacity` is as in `route`."""
    matrices, biases = parameters
    weights, units = _in_units(experts, weights.astype(jnp.float32), len(matrices.up), x.dtype)
    routing, row_weights = route(operation.backend, experts, weights, len(matrices.up), capacity)
    first = [(w, bias) for w, bias in zip(matrices[:2], biases, strict=False) if w is not None]
    if not matrices.up.size:
        y = jnp.zeros_like(x)
    elif isinstance(activation, Program):
        y = _fused(operation, activation, routing, x, row_weights, first, matrices.down)
    else:
        y = _unfused(operation, activation, routing, x, row_weights, first, matrices.down)
    if biases.down is not None:
        table = biases.down.astype(x.dtype if biases.down.dtype == x.dtype else jnp.float32)
        indices, weights = jax.lax.collapse(experts, -2), jax.lax.collapse(weights, -2)
        plan, offsets = bags_of(table, indices, x.shape[-2])
        request = map(Vectors, (indices, offsets, weights))
        y += apply(Lookup(operation.backend, plan, table.dtype), *request, ABSENT, Operand(table)).astype(y.dtype)
    return y if units is None else (y.astype(jnp.float32) * units).astype(y.dtype)


def _in_units(experts: jax.Array, weights: jax.Array, count: int, dtype: Any) -> tuple[jax.Array, jax.Array | None]:
    """For float16, divides each token's weights by a power of two, since small ones would make its rows underflow."""
    if dtype != jnp.float16:
        return weights, None
    sizes = jnp.where(is_expert(experts, count), abs(jax.lax.stop_gradient(weights)), 0)
    units = jnp.ldexp(jnp.float32(1), jnp.clip(jnp.frexp(sizes.max(-1, keepdims=True))[1], -10, 0))
    return weights / units, units


def _fused(
    operation: Dispatch,
    program: Program,
    routing: Routing,
    x: jax.Array,
    weights: jax.Array,
    first: list[tuple[jax.Array, jax.Array | None]],
    down: jax.Array,
) -> jax.Array:
    biases = []
    if given := [bias for _, bias in first if bias is not None]:
        biases = [
            Operand((jnp.zeros_like(given[0]) if bias is None else bias).astype(jnp.float32)) for _, bias in first
        ]
    fused = Experts(operation.backend, operation.precision, Activation(program), len(first))
    return apply(fused, *routing, Operand(x), Vectors(weights), Stack(down), *(Stack(w) for w, _ in first), *biases)[0]


def _unfused(
    operation: Dispatch,
    activation: Callable[..., jax.Array],
    routing: Routing,
    x: jax.Array,
    weights: jax.Array,
    first: list[tuple[jax.Array, jax.Array | None]],
    down: jax.Array,
) -> jax.Array:
    def product(w: jax.Array, bias: jax.Array | None) -> jax.Array:
        found = operation.dispatch(routing, x, Stack(w)).astype(jnp.float32)
        if bias is None:
            return found
        # As a product, the bias gets a gradient whose sums have a fixed order.
        repeat = RaggedDot(operation.backend, found.dtype, Precision.HIGHEST)
        ones = Operand(jnp.ones_like(weights)[..., None])
        return found + apply(repeat, ones, Stack(bias[:, None].astype(jnp.float32)), routing.bounds)

    products = [product(*pair) for pair in first]
    with jax.numpy_rank_promotion("allow"):
        hidden = checks.dense_array("the result of activation", activation(*products))
    if hidden.shape != products[0].shape:
        raise ValueError(f"activation must be elementwise, but turned shape {products[0].shape} into {hidden.shape}")
    hidden = (hidden.astype(jnp.float32) * weights[..., None]).astype(x.dtype)
    return operation.combine(routing, [hidden], [Stack(down)], x.shape[-2])
