"""The one JAX primitive behind every operation, with its lowering, batching, gradient and sharding rules.

`apply` binds the primitive, with the operation as its parameter. The primitive

- lowers to the operation's `forward`, on the chosen backend or on the platform's default;
- under `vmap`, takes the mapped axis as one more batch axis, so that a kernel is launched only once;
- under `grad`, becomes a `jax.custom_vjp` around the operation's own `backward`;
- on a mesh, runs on each device's shard of the arrays: see `jbs.core.sharding_rule`.

The primitive lies outside `custom_vjp` so that `backward` sees the mapped axis too, and can sum a shared operand's
gradient while computing it. `backward` calls `apply` again, so the rules nest.
"""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jbs.base import fingerprint, sharding
from jbs.base.checks import Shape
from jbs.core import backends, contexts, partitioner
from jbs.core.backends import Backend
from jbs.core.operand import Operand
from jbs.core.sharding_rule import Axes, Name, Placement, ShardingRule, own_layout
from jbs.sparse.padding import with_rank

type Wanted = tuple[Shape | None, ...]


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A function of `Operand`s that broadcasts over their batch axes. Its fields are its static options."""

    backend: backends.Choice

    @abc.abstractmethod
    def result(self, *operands: Any) -> Any:
        """The result's `ShapeDtypeStruct`, or a pytree of them. The operands may be abstract."""

    @abc.abstractmethod
    def forward(self, backend: Backend, *operands: Any) -> Any:
        """Computes the result on a backend. Never called for an empty result."""

    def axes(self, *operands: Any) -> Axes:
        """The axes that can be sharded across devices. The operands may be abstract."""
        return Axes()

    def on_device(self, parts: Mapping[Name, int], *operands: Any) -> "Operation":
        """The operation that one device runs on its shards. `parts` has the number of shards of each sharded axis."""
        return self

    def before_backward(self, wanted: Wanted) -> "Operation":
        """The operation to run as the forward pass when these gradients are wanted. Its result has the same shapes."""
        return self

    @abc.abstractmethod
    def residuals(self, result: Any, *operands: Any) -> Any:
        """The values to save for `backward`."""

    @abc.abstractmethod
    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Sequence[jax.Array | None]:
        """The gradient of each operand's data.

        For each operand, `wanted` has the batch shape of its data, or None if its gradient is not needed. A gradient
        may have a larger batch shape than that, and is then summed down to it.
        """


def apply(operation: Operation, *operands: Operand) -> Any:
    """Runs an operation, under whatever transformations are active."""
    with jax.named_scope(f"jbs.{type(operation).__name__}"):
        return _apply(operation, operands)


def _apply(operation: Operation, operands: Sequence[Operand]) -> Any:
    rank = max(len(batch) for x in operands for batch in (x.data_batch, x.layout_batch))
    leaves, tree = jax.tree.flatten(tuple(_with_batch_rank(operand, rank) for operand in operands))
    return _bind(operation, tree, sharding.varying_alike(*leaves))


def summed_axes(batch: Shape, joint: Shape) -> tuple[int, ...]:
    """The batch axes to sum over to get from `joint` to `batch`. They are negative, since `vmap` prepends axes."""
    padded = (1,) * (len(joint) - len(batch)) + batch
    return tuple(axis for axis in range(-len(joint), 0) if padded[axis] == 1 != joint[axis])


def after_summing(joint: Shape, summed: tuple[int, ...]) -> Shape:
    """The batch shape that is left by a sum over `summed`."""
    return tuple(1 if axis in summed else joint[axis] for axis in range(-len(joint), 0))


def _with_batch_rank(operand: Operand, rank: int) -> Operand:
    def extend(tree: Any, batch: Shape) -> Any:
        missing = rank - len(batch)
        return jax.tree.map(lambda leaf: with_rank(leaf, leaf.ndim + missing), tree) if missing else tree

    layout = None if operand.layout is None else operand.layout.sealed()
    data, layout = extend(operand.data, operand.data_batch), extend(layout, operand.layout_batch)
    return dataclasses.replace(operand, data=data, layout=layout)


def _bind(operation: Operation, tree: Any, leaves: Sequence[Any]) -> Any:
    bind = _primitive.bind if sharding.explicit_mesh(leaves) is None else _on_explicit_axes
    results = bind(*leaves, operation=operation, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(operation.result(*tree.unflatten(leaves))), results)


def _sharding_rule(operation: Operation, operands: Sequence[Operand]) -> ShardingRule:
    return ShardingRule.of(operation.axes(*operands), operands, operation.result(*operands))


def _on_device(operation: Operation, tree: Any, rule: ShardingRule, placement: Placement, *leaves: Any) -> list[Any]:
    """Runs the operation on one device's shards, and all-reduces the results that are partial sums."""
    operands = [own_layout(x, placement) for x in tree.unflatten(leaves)]
    local = operation.on_device({name: jax.lax.axis_size(axes) for name, axes in placement.items()}, *operands)
    return rule.summed(jax.tree.leaves(_apply(local, operands)), placement)


@functools.partial(jax.jit, static_argnames=("operation", "tree"))
def _on_explicit_axes(*leaves: Any, operation: Operation, tree: Any) -> list[Any]:
    """Wraps the primitive in a `shard_map`, so that `backward` also sees only one device's shards."""
    mesh, rule = sharding.explicit_mesh(leaves), _sharding_rule(operation, tree.unflatten(leaves))
    placement = rule.place(dict(enumerate(map(sharding.spec_of, leaves))), mesh)
    specs = rule.specs(placement)
    for leaf, spec in zip(leaves, specs, strict=False):
        sharding.require(f"an operand of jbs's {type(operation).__name__}", leaf, spec)
    if mesh.auto_axes and not mesh.manual_axes:  # Inside a `shard_map`, XLA would not shard along the Auto axes.
        bind = functools.partial(_primitive.bind, operation=operation, tree=tree)
        return sharding.as_auto(bind, mesh, specs[len(leaves) :])(*leaves)
    on_device = functools.partial(_on_device, operation, tree, rule, placement)
    results = [jax.P(*spec) for spec in specs[len(leaves) :]]
    return sharding.on_each_device(on_device, mesh, specs[: len(leaves)], results)(*leaves)


def _abstract_eval(*avals: Any, operation: Operation, tree: Any) -> list[Any]:
    replicated = avals[0].sharding.update(spec=jax.P())
    return [
        avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=replicated)
        for result in jax.tree.leaves(operation.result(*tree.unflatten(avals)))
    ]


def _lower(ctx: Any, *values: Any, operation: Operation, tree: Any, on_cuda: bool) -> Any:
    backend = backends.resolve(operation.backend, on_cuda=on_cuda)
    if partitioner.is_needed(ctx):
        return _lower_on_auto_axes(ctx, values, operation, tree)

    def forward(*leaves: jax.Array) -> list[jax.Array]:
        if all(aval.size == 0 for aval in ctx.avals_out):
            return [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out]
        return jax.tree.leaves(operation.forward(backend, *tree.unflatten(leaves)))

    # A backend works on one device's arrays, and need not know the axes that they vary over.
    local = [aval.update(manual_axis_type=type(aval.manual_axis_type)()) for aval in ctx.avals_in]
    return mlir.lower_fun(forward, multiple_results=True)(ctx.replace(avals_in=local), *values)


def _lower_on_auto_axes(ctx: Any, values: Sequence[Any], operation: Operation, tree: Any) -> Any:
    operands = tree.unflatten(ctx.avals_in)
    rule, patterns = _sharding_rule(operation, operands), [x.layout for x in operands if x.is_sparse]
    digests = [x.digest for x in patterns if x.is_static]
    identity = repr((fingerprint.AT_IMPORT, contexts.device.value, operation, tree, digests))
    on_device = functools.partial(_on_device, operation, tree, rule)
    return partitioner.lower(
        ctx, values, rule, on_device, backends.settings(operation.backend, ctx.module_context), identity
    )


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[list[Any], list[int]]:
    def mapped_axis_first(part: Any, part_axes: Any) -> Any:
        """Moves the mapped axis to the front, or adds one of size 1. All leaves of a layout get the same size."""
        pairs = list(zip(jax.tree.leaves(part), jax.tree.leaves(part_axes), strict=True))
        size = next((leaf.shape[axis] for leaf, axis in pairs if axis >= 0), 1)
        return [
            jnp.moveaxis(leaf, axis, 0) if axis >= 0 else jnp.broadcast_to(leaf, (size, *leaf.shape))
            for leaf, axis in pairs
        ]

    unflatten = params["tree"].unflatten
    operands = zip(unflatten(leaves), unflatten([-1 if axis is None else axis for axis in axes]), strict=True)
    moved = [
        leaf
        for x, x_axes in operands
        for leaf in (*mapped_axis_first(x.data, x_axes.data), *mapped_axis_first(x.layout, x_axes.layout))
    ]
    results = jax.tree.leaves(_bind(params["operation"], params["tree"], moved))
    return results, [0] * len(results)


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, tree: Any) -> Any:
    active = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    wanted = tuple(
        operand.data_batch if index.data in active else None
        for operand, index in zip(tree.unflatten(leaves), tree.unflatten(range(len(leaves))), strict=True)
    )

    def of_active(values: dict[int, Any]) -> list[Any]:
        operands = tree.unflatten([values.get(index, leaf) for index, leaf in enumerate(leaves)])
        return jax.tree.leaves(_differentiable(operation, wanted, operands))

    return jax.jvp(of_active, ({index: leaves[index] for index in active},), (active,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(operation: Operation, wanted: Wanted, operands: tuple[Operand, ...]) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    return _bind(operation, tree, leaves)


def _forward_rule(operation: Operation, wanted: Wanted, operands: tuple[Operand, ...]) -> tuple[Any, Any]:
    leaves, tree = jax.tree.flatten(operands)
    result = _bind(operation.before_backward(wanted), tree, leaves)
    templates = tuple(dataclasses.replace(operand, data=None, layout=None) for operand in operands)
    return result, (operation.residuals(result, *operands), templates)


def _backward_rule(operation: Operation, wanted: Wanted, saved: Any, cotangent: Any) -> tuple[Any]:
    def sum_to_batch(gradient: Any, batch: Shape | None) -> jax.Array | None:
        if batch is None:
            return None
        axes = [axis for axis, size in enumerate(batch) if size != gradient.shape[axis]]
        return gradient.sum(axes, keepdims=True) if axes else gradient

    residuals, templates = saved
    gradients = map(sum_to_batch, operation.backward(residuals, cotangent, wanted), wanted)
    return (
        tuple(dataclasses.replace(template, data=data) for template, data in zip(templates, gradients, strict=True)),
    )


_differentiable.defvjp(_forward_rule, _backward_rule)

_primitive = Primitive("jbs")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(_primitive, functools.partial(_lower, on_cuda=True), platform="cuda")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
