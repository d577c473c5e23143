"""The one JAX primitive behind every operation, with its lowering, batching, gradient and sharding rules.

`apply` binds the primitive, with the operation as its parameter. The primitive

- lowers to the operation's `forward`, on the chosen backend or on the platform's default;
- under `vmap`, takes the mapped axis as one more batch axis, so that a kernel is launched only once;
- under `grad` or `jvp`, is followed by its `Derivative`, a linear map made of the operation's own `backward`;
- transposes, where it is linear, to that `backward` too;
- on a mesh, runs on each device's shard of the arrays: see `jbs.core.sharding_rule`.

The primitive is batched before it is differentiated, so `backward` sees the mapped axis too, and can sum a shared
operand's gradient while computing it. `backward` calls `apply` again, so the rules nest.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jbs.base import checks, fingerprint, sharding
from jbs.base.checks import Shape
from jbs.core import backends, contexts, partitioner
from jbs.core.backends import Backend
from jbs.core.derivative import Derivative, gradients_of
from jbs.core.derivative import Wanted as Wanted
from jbs.core.linear import active_tangents, jvp_of_active
from jbs.core.operand import Operand
from jbs.core.sharding_rule import Axes, Name, Placement, ShardingRule, own_layout
from jbs.sparse.padding import with_rank


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A function of `Operand`s that broadcasts over their batch axes. Its fields are its static options."""

    backend: backends.Choice
    checkpoint_name: ClassVar[str | None] = None  # by which a policy of `jax.checkpoint` can save the result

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

    def across(self, placement: Placement) -> "Operation":
        """The operation for one device, told which mesh axes divide the work so that it can run collectives."""
        return self

    def before_backward(self, wanted: Wanted) -> "Operation":
        """The operation to run as the forward pass when these gradients are wanted.

        Its result has the same leaves, and may have more after them, which only `residuals` gets.
        """
        return self

    def decomposition(self, wanted: Wanted, *operands: Any) -> Callable[..., Any] | None:
        """If `backward` does not suit these gradients: a function of the operands for JAX to differentiate instead."""
        return None

    @abc.abstractmethod
    def residuals(self, result: Any, *operands: Any) -> Any:
        """The values to save for `backward`."""

    @abc.abstractmethod
    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> Sequence[jax.Array | None]:
        """The gradient of each operand's data.

        For each operand, `wanted` has the batch shape of its data, or None if its gradient is not needed. A gradient
        may have a larger batch shape than that, and is then summed down to it. JAX must be able to transpose this
        function in `cotangent`, unless the operation has a `tangent`.
        """

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> Any:
        """The result's tangent, given those of the operands' data, or None to have JAX derive it from `backward`."""
        return None

    def is_linear(self, operands: set[int]) -> bool:
        """Whether the result is linear in those operands together. If it ever is, `residuals` must not read it."""
        return False


class LinearOperation(Operation):
    """An operation that is linear in all its floating operands together."""

    def is_linear(self, operands: set[int]) -> bool:
        return True


class DiscreteOperation(Operation):
    """An operation whose result or whose operands are integers, so that it has no gradient."""

    def residuals(self, result: Any, *operands: Any) -> None:
        return None

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[None]:
        return [None] * len(wanted)


def product_rule(
    product: Callable[[Operand, Operand], jax.Array], factors: Sequence[Operand], tangents: Sequence[jax.Array | None]
) -> list[jax.Array]:
    """The terms of a product's tangent: one for each of its two factors that has a tangent."""
    (a, b), (da, db) = factors[:2], tangents[:2]
    terms = [] if da is None else [product(dataclasses.replace(a, data=da), b)]
    return terms if db is None else [*terms, product(a, dataclasses.replace(b, data=db))]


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

    if (layout := operand.layout) is not None:
        layout = layout.shared if layout.batch_shape == operand.data_batch else layout
        layout = extend(layout.sealed(), layout.batch_shape)
    return dataclasses.replace(operand, data=extend(operand.data, operand.data_batch), layout=layout)


def _bind(operation: Operation, tree: Any, leaves: Sequence[Any]) -> Any:
    for leaf in leaves:  # `vmap` can add an axis that the public function never saw.
        checks.fixed_shape(f"an operand of {type(operation).__name__}", leaf.shape)
    bind = _primitive.bind if sharding.explicit_mesh(leaves) is None else _on_explicit_axes
    results = bind(*leaves, operation=operation, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(operation.result(*tree.unflatten(leaves))), results)


def _sharding_rule(operation: Operation, operands: Sequence[Operand]) -> ShardingRule:
    return ShardingRule.of(operation.axes(*operands), operands, operation.result(*operands))


def _on_device(operation: Operation, tree: Any, rule: ShardingRule, placement: Placement, *leaves: Any) -> list[Any]:
    """Runs the operation on one device's shards, and all-reduces the results that are partial sums."""
    operands = [own_layout(x, placement) for x in tree.unflatten(leaves)]
    local = operation.on_device({name: jax.lax.axis_size(axes) for name, axes in placement.items()}, *operands)
    return rule.summed(jax.tree.leaves(_apply(local.across(placement), operands)), placement)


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

    # A backend works on one device's arrays, and need not know the axes that they vary over. Nor is any Explicit axis
    # in use by now, and such an axis would keep them from being combined with a kernel's results, which are on no mesh.
    def local(aval: Any) -> Any:
        if aval.sharding.mesh.explicit_axes:
            aval = aval.update(sharding=aval.sharding.update(mesh=sharding.made_auto(aval.sharding.mesh)))
        return aval.update(manual_axis_type=type(aval.manual_axis_type)())

    ctx = ctx.replace(avals_in=[local(aval) for aval in ctx.avals_in])
    with jax.sharding.use_abstract_mesh(sharding.made_auto(jax.sharding.get_abstract_mesh())):
        return mlir.lower_fun(forward, multiple_results=True)(ctx, *values)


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


def _wanted(tree: Any, leaves: Sequence[Any], chosen: Container[int]) -> Wanted:
    """The batch shape of each operand whose data is one of the `chosen` leaves, and None for the others."""
    pairs = zip(tree.unflatten(leaves), tree.unflatten(range(len(leaves))), strict=True)
    return tuple(operand.data_batch if index.data in chosen else None for operand, index in pairs)


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, tree: Any) -> Any:
    active = active_tangents(tangents)
    wanted = _wanted(tree, leaves, active)
    if (fn := operation.decomposition(wanted, *tree.unflatten(leaves))) is not None:
        return jvp_of_active(lambda values: jax.tree.leaves(fn(*tree.unflatten(values))), leaves, tangents)
    result = _bind(operation.before_backward(wanted), tree, leaves)
    if operation.checkpoint_name is not None:  # Here, the name covers both the result and the residuals made of it.
        result = jax.tree.map(lambda x: checkpoint_name(x, operation.checkpoint_name), result)
    declared, structure = jax.tree.flatten(operation.result(*tree.unflatten(leaves)))
    results = jax.tree.leaves(result)[: len(declared)]
    types = tuple(jax.typeof(x).to_tangent_aval() for x in results)
    if not active:
        return results, [ad.Zero(x) for x in types]
    constants, residuals = jax.tree.flatten(operation.residuals(result, *tree.unflatten(leaves)))
    return results, Derivative(operation, wanted, residuals, structure, types).tangents(constants, [*active.values()])


def _transpose(cotangents: Sequence[Any], *leaves: Any, operation: Operation, tree: Any) -> list[Any]:
    """The transpose of a linear operation is its gradient, which is the same at any point."""
    unknown = [index for index, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    refusal = TypeError(
        f"jbs's {type(operation).__name__} is not linear in the arrays that are being transposed, or has no transpose "
        "in them. To transpose its derivative, use jax.vjp"
    )
    if any(not jnp.issubdtype(leaves[index].aval.dtype, jnp.inexact) for index in unknown):
        raise refusal
    # Not zeros, because a gradient may skip the rows whose cotangent is zero.
    point = [ad.instantiate_zeros(ad.Zero(x.aval)) + 1 if n in unknown else x for n, x in enumerate(leaves)]
    operands, wanted = tree.unflatten(point), _wanted(tree, point, unknown)
    if not operation.is_linear({index for index, batch in enumerate(wanted) if batch is not None}):
        raise refusal
    cotangent = jax.tree.unflatten(
        jax.tree.structure(operation.result(*operands)), map(ad.instantiate_zeros, cotangents)
    )
    gradients = gradients_of(operation, operation.residuals(None, *operands), cotangent, wanted)
    by_leaf = {x.data: gradient for x, gradient in zip(tree.unflatten(range(len(leaves))), gradients, strict=True)}
    return [by_leaf.get(index) for index in range(len(leaves))]


_primitive = Primitive("jbs")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(_primitive, functools.partial(_lower, on_cuda=True), platform="cuda")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
