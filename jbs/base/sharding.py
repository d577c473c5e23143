"""Keeps the plain JAX around the operations on the devices that its batch axes are sharded over."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import is_traced

type MeshAxes = tuple[str, ...]

UNBATCHED = -1  # For `batched`: arrays with no batch axes, whose sharding the caller has checked.


def spec_of(x: Any) -> tuple[MeshAxes, ...]:
    """For each axis of an array, the Explicit mesh axes that it is sharded over."""
    spec = jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else (None,) * jnp.ndim(x)
    return tuple(() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec)


def explicit_mesh(*values: Any) -> Any:
    """The abstract mesh of a leaf that is sharded over an Explicit axis, or None."""
    return next((jax.typeof(x).sharding.mesh for x in jax.tree.leaves(values) if any(spec_of(x))), None)


def count(mesh: Any, axes: MeshAxes) -> int:
    """The number of devices along some axes of a mesh."""
    return math.prod(mesh.shape[axis] for axis in axes)


def require(name: str, x: Any, spec: Sequence[MeshAxes]) -> None:
    """Requires each axis of `x` to be whole, or sharded as `spec` says. A mesh axis of one device divides nothing."""
    for axis, (given, served) in enumerate(zip(spec_of(x), spec, strict=True)):
        mesh = jax.typeof(x).sharding.mesh if given else None
        ours, theirs = ([one for one in axes if mesh.shape[one] > 1] for axes in (given, served)) if mesh else ([], [])
        if ours != theirs[: len(ours)]:
            raise ValueError(
                f"{name}, {jax.typeof(x).str_short()}, cannot be sharded over {', '.join(map(repr, ours))} along axis "
                f"{axis - len(spec)}. jbs divides batch axes, heads, and the axes of a product that no sparse matrix "
                "has, if all the arrays agree. Gather it with jax.reshard, or call jbs inside jax.shard_map"
            )


def gathered(x: jax.Array) -> jax.Array:
    """`x`, whole along every Explicit axis."""
    mesh = explicit_mesh(x)
    return x if mesh is None else jax.reshard(x, jax.NamedSharding(mesh, jax.P()))


def varying_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, each varies as any does. A `custom_vjp` needs that cast, whose gradient sums over devices."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    axes = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(axes - own), to="varying") if axes - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def on_each_device(fn: Callable[..., Any], mesh: Any, in_specs: Sequence[Any], out_specs: Any) -> Callable[..., Any]:
    """`shard_map` over the Explicit axes, for arrays that may still be whole along some of them."""
    specs = tuple(jax.P(*spec) for spec in in_specs)
    names = set(() if mesh.are_all_axes_explicit else mesh.explicit_axes)  # The default leaves out those of `vmap`.
    if mesh.manual_axes:  # JAX gives wrong shapes to the residuals that a `shard_map` inside another makes.
        fn = jax.checkpoint(fn, prevent_cse=False)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out_specs, axis_names=names)
    return lambda *arrays: mapped(*jax.reshard(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs)))


def as_auto(fn: Callable[..., Any], mesh: Any, out_specs: Sequence[Any]) -> Callable[..., Any]:
    """For a function from arrays to a list of them: runs it with the Explicit axes as Auto axes."""

    def call(*arrays: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(auto := _made_auto(mesh)):
            results = fn(*_resharded(arrays, auto, ()))
        with jax.sharding.use_abstract_mesh(mesh):
            return [_resharded(x, mesh, spec) for x, spec in zip(results, out_specs, strict=True)]

    return call


def _made_auto(mesh: Any) -> Any:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))


def batched[**P, R](*takes: int | None, gives: int = 1) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a function that treats each matrix of a batch alone, in ways for which JAX has no Explicit rule.

    If a traced argument lies on a mesh with Explicit axes, the function runs with those as Auto axes. Its results are
    sharded along the batch axes as the arguments were. Layouts and their tables count as one axis after the batch.

    Args:
        *takes: For each of the first arguments, how many axes its arrays have after the batch axes.
        gives: The same for the first array of the result. The others have as many batch axes.
    """

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def on_auto_axes(*args: P.args, **kwargs: P.kwargs) -> R:
            arrays = [(x, core) for x, core in zip(args, takes, strict=False) if core is not None]
            # An array that looks whole may be sharded along an axis that `vmap` hides.
            meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if is_traced(x))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return fn(*args, **kwargs)
            batch = _joint_spec([pair for x, core in arrays if core != UNBATCHED for pair in _with_cores(x, core)])
            auto = _made_auto(mesh)
            with jax.sharding.use_abstract_mesh(auto):
                given: Any = [
                    x if core is None else _resharded(x, auto, ()) for x, core in zip(args, takes, strict=False)
                ]
                given += args[len(takes) :]
                result = fn(*given, **kwargs)
            x, core = _with_cores(result, gives)[0]
            with jax.sharding.use_abstract_mesh(mesh):
                return _resharded(result, mesh, ((),) * (x.ndim - core - len(batch)) + batch)

        return on_auto_axes

    return decorate


def _with_cores(tree: Any, core: int) -> list[tuple[Any, int]]:
    """Each array of a pytree, or one table for each layout, with the number of axes after its batch axes."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "row_starts"))
    return [(x.rows, 1) if hasattr(x, "row_starts") else (x, core) for x in leaves]


def _joint_spec(arrays: list[tuple[Any, int]]) -> tuple[MeshAxes, ...]:
    """How the batch axes of the arrays are sharded, when they are broadcast together."""
    joint: dict[int, MeshAxes] = {}
    for x, core in arrays:
        batch = spec_of(x)[: max(jnp.ndim(x) - core, 0)]
        for axis, own in enumerate(batch, -len(batch)):
            if own and axis not in joint and not set(own) & set().union(*joint.values()):
                joint[axis] = own
        require("an array", x, [joint.get(axis, ()) for axis in range(-len(batch), 0)] + [()] * min(core, jnp.ndim(x)))
    return tuple(joint.get(axis, ()) for axis in range(min(joint, default=0), 0))


def _resharded(tree: Any, mesh: Any, leading: tuple[MeshAxes, ...]) -> Any:
    def reshard(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        spec = [axes if size % count(mesh, axes) == 0 else () for axes, size in zip(leading, x.shape, strict=False)]
        return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map(reshard, tree)


def parts_of(x: jax.Array) -> tuple[int, ...]:
    """Into how many parts devices may divide each axis. Auto axes, which XLA places, count for the first that fit."""
    mesh, parts = jax.typeof(x).sharding.mesh, []
    unplaced = count(mesh, mesh.auto_axes)
    for size, axes in zip(x.shape, spec_of(x), strict=True):
        taken = math.gcd(size // count(mesh, axes), unplaced)
        parts.append(count(mesh, axes) * taken)
        unplaced //= taken
    return tuple(parts)


def argsort(keys: Any, *, descending: bool = False) -> jax.Array:
    """Stable, in int32. Under `shard_map`, the result of `jnp.argsort` claims to be the same on every device."""
    return varying_alike(jnp.argsort(keys, stable=True, descending=descending).astype(jnp.int32), keys)[0]


def top_k(values: jax.Array, k: int) -> jax.Array:
    """The indices that `lax.top_k` gives. XLA gathers the input of that, so on a mesh they come from a sort."""
    mesh = jax.typeof(values).sharding.mesh
    if count(mesh, mesh.auto_axes + mesh.explicit_axes) == 1:
        return jax.lax.top_k(values, k)[1]
    return _sorted_down(values)[..., :k]


@batched(1)
def _sorted_down(values: jax.Array) -> jax.Array:
    return argsort(values, descending=True)
