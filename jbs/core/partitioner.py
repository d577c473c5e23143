"""Custom partitioning of an operation on a mesh with Auto axes, where only XLA knows how the arrays are sharded.

XLA propagates shardings through the operation by the names of its axes. While compiling, it asks for the per-device
program, and reshards any array whose sharding differs from what that program needs.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jbs.base.checks import Shape
from jbs.base.sharding import MeshAxes
from jbs.core.sharding_rule import ShardingRule


def is_needed(ctx: Any) -> bool:
    """Whether XLA may shard the arrays of the operation that is being lowered. An exported program cannot call back."""
    module, avals = ctx.module_context, [*ctx.avals_in, *ctx.avals_out]
    has_devices = getattr(module.axis_context, "num_devices", 1) > 1  # Inside `shard_map` there is no such field.
    is_explicit = all(x.sharding.mesh.are_all_axes_explicit for x in avals)
    return has_devices and not is_explicit and not module.lowering_parameters.for_export and all(x.size for x in avals)


def lower(
    ctx: Any,
    values: Sequence[Any],
    rule: ShardingRule,
    on_device: Callable[..., Any],
    settings: Callable[[], Any],
    identity: str,
) -> Any:
    """Lowers a call in which each device computes `on_device(placement, *shards)`.

    `on_device` is traced under `settings()`. It does not appear in the lowered program, so `identity` must distinguish
    it from every other such function, and be valid across processes.
    """
    context, avals = ctx.module_context.axis_context, [*ctx.avals_in, *ctx.avals_out]
    # These devices are only placeholders for positions in the mesh. To be given the real ones, jbs would have to rule
    # out abstract meshes.
    devices = np.resize(np.array(jax.devices()), context.num_devices)
    # The largest operand comes first, so that it keeps its sharding.
    order = sorted(range(len(avals)), key=lambda array: (array >= rule.inputs, -avals[array].size))

    def partition(_: Any, arguments: Any, results: Any) -> Any:
        arrays = [*arguments, *results]
        shape = min(_factorings(len(devices)), key=lambda shape: sum(_spec(x, shape) is None for x in arrays))
        specs = {n: spec for n in order if (spec := _spec(arrays[n], shape)) is not None}
        mesh = jax.sharding.Mesh(devices.reshape(shape), _axis_names(shape))
        placement = rule.place(specs, mesh)
        shardings = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in rule.specs(placement)]
        inputs, outputs = tuple(shardings[: rule.inputs]), shardings[rule.inputs :]
        shard_avals = tuple(
            jax.core.ShapedArray(sharding.shard_shape(x.shape), x.dtype)
            for sharding, x in zip(outputs, results, strict=True)
        )
        program = functools.partial(on_device, placement)
        return (
            mesh,
            functools.partial(_program.bind, fn=program, results=shard_avals, settings=settings),
            outputs,
            inputs,
        )

    call = custom_partitioning(lambda *_: [jax.lax.empty(x.shape, x.dtype) for x in ctx.avals_out])  # for the types
    call.def_partition(partition, decode_shardings=False, sharding_rule=_shardy_rule(rule, [x.shape for x in avals]))
    context = dataclasses.replace(context, device_assignment=tuple(devices), abstract_mesh=None)

    def labelled(*arrays: jax.Array) -> list[jax.Array]:
        # JAX's persistent compilation cache can be told to ignore the address of `partition`. This hash then keeps
        # different operations from sharing a cache entry.
        with set_xla_metadata(jbs_operation=hashlib.sha256(identity.encode()).hexdigest()):
            return call(*arrays)

    module = ctx.module_context.replace(axis_context=context)
    return mlir.lower_fun(labelled)(ctx.replace(module_context=module), *values)


def _shardy_rule(rule: ShardingRule, shapes: list[Shape]) -> SdyShardingRule:
    """Translates `rule` for Shardy. An axis, or part of one, that has no name gets a factor that must be replicated."""
    mappings, replicated, standalone = [], [], set()
    sizes: dict[str, int] = {}
    for array, (axes, shape) in enumerate(zip(rule.arrays, shapes, strict=True)):
        mapping = []
        for position, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            factors = {f"named_{name}".replace("-", "_"): rule.sizes[name] for name in axis}
            if (rest := size // math.prod(factors.values())) != 1 or not factors:
                replicated.append(f"whole_{array}_{position}")
                factors[replicated[-1]] = rest
            sizes |= factors
            standalone |= set(factors) if len(factors) == 1 else set()
            mapping.append(CompoundFactor(*factors) if len(factors) > 1 else next(iter(factors)))
        mappings.append(ArrayMapping(*mapping))
    factor_sizes: dict[str, Any] = {factor: size for factor, size in sizes.items() if factor not in standalone}
    inputs, outputs = tuple(mappings[: rule.inputs]), tuple(mappings[rule.inputs :])
    return SdyShardingRule(inputs, outputs, need_replication_factors=tuple(replicated), **factor_sizes)


def _factorings(count: int) -> Iterator[Shape]:
    """Yields each ordering of the prime factors of `count`.

    On a mesh of such a shape, even a part of one of the user's mesh axes has a name.
    """
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % less for less in range(2, prime)):
            yield from ((prime, *rest) for rest in _factorings(count // prime))


def _axis_names(shape: Shape) -> MeshAxes:
    return tuple(f"jbs{axis}" for axis in range(len(shape)))


def _spec(array: Any, shape: Shape) -> tuple[MeshAxes, ...] | None:
    """How an array is sharded over a mesh of that shape, or None if that mesh cannot express it."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding.is_replicated() or sharding.is_maximal():
        return ((),) * array.ndim
    tiles = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), sharding.tile_assignment_dimensions())
    mesh_coords, names, spec = np.indices(shape).reshape(len(shape), -1), _axis_names(shape), []
    for tile in tiles[: array.ndim]:  # the shard that each device holds, along one axis of the array
        steps = [tile[math.prod(shape[axis + 1 :])] for axis in range(len(shape))]
        axes = sorted(np.flatnonzero(steps), key=lambda axis: -steps[axis])
        if np.any(
            tile != (np.ravel_multi_index(tuple(mesh_coords[axes]), [shape[axis] for axis in axes]) if axes else 0)
        ):
            return None
        spec.append(tuple(names[axis] for axis in axes))
    return tuple(spec)


def _lower_program(ctx: Any, *values: Any, fn: Callable[..., Any], results: Any, settings: Callable[[], Any]) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), settings():
        avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        return mlir.lower_fun(fn)(ctx.replace(avals_in=avals), *values)


# One device's program, traced without the user's mesh. Explicit axes would leave annotations that XLA no longer reads.
_program = Primitive("jbs_on_device")
_program.multiple_results = True
_program.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_program, _lower_program)
