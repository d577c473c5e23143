"""Sharding helpers that keep the plain JAX code around each operation sharded along its batch axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import is_traced

type MeshAxes = tuple[str, ...]
type AxisName = str | MeshAxes | None

UNBATCHED = -1  # Tells `batched` that an argument has no batch axes, and that the caller has checked its sharding.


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
    """Requires each axis of `x` to be replicated, or sharded as `spec` says. Mesh axes of one device are ignored."""
    for axis, (given, expected) in enumerate(zip(spec_of(x), spec, strict=True)):
        mesh = jax.typeof(x).sharding.mesh if given else None
        used, allowed = (
            ([one for one in axes if mesh.shape[one] > 1] for axes in (given, expected)) if mesh else ([], [])
        )
        if used != allowed[: len(used)]:
            raise ValueError(
                f"{name}, {jax.typeof(x).str_short()}, cannot be sharded over {', '.join(map(repr, used))} along axis "
                f"{axis - len(spec)}. jbs divides batch axes, heads, a vocabulary, and the axes of a product that no "
                "sparse matrix has, if all the arrays agree and no mesh axis divides two of those. Gather it with "
                "jax.reshard, or call jbs inside jax.shard_map"
            )


def gathered(x: jax.Array) -> jax.Array:
    """All-gathers `x`, so that it is replicated along every Explicit axis."""
    mesh = explicit_mesh(x)
    return x if mesh is None else jax.reshard(x, jax.NamedSharding(mesh, jax.P()))


def named_axes(axis_name: Any, argument: str = "axis_name") -> MeshAxes:
    """Checks an argument that is None, the name of a mesh axis, or several names."""
    axes = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        jax.lax.axis_size(axes)
    except (NameError, TypeError, ValueError) as error:
        raise ValueError(f"{argument} must name axes of an enclosing jax.shard_map, got {axis_name!r}") from error
    if len(set(axes)) < len(axes):
        raise ValueError(f"{argument} must name each axis only once, got {axis_name!r}")
    return axes


def varying_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, casts the arrays to vary over every mesh axis that any of them varies over.

    A hand-written gradient relies on this cast, whose own gradient is the sum over devices.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    axes = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(axes - own), to="varying") if axes - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def varying_along[Tree](axes: MeshAxes, tree: Tree) -> Tree:
    """`varying_alike` for the arrays of a pytree, which then vary over `axes` too. With no axes it casts nothing."""
    if not axes:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, varying_alike(jax.lax.axis_index(axes), *leaves)[1:])


def on_each_device(fn: Callable[..., Any], mesh: Any, in_specs: Sequence[Any], out_specs: Any) -> Callable[..., Any]:
    """A `shard_map` over the Explicit axes that first reshards its arguments, which may still be replicated."""
    specs = tuple(jax.P(*spec) for spec in in_specs)
    names = set(() if mesh.are_all_axes_explicit else mesh.explicit_axes)  # The default leaves out those of `vmap`.
    if mesh.manual_axes:  # JAX gives wrong shapes to the residuals that a `shard_map` inside another makes.
        fn = jax.checkpoint(fn, prevent_cse=False)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out_specs, axis_names=names)
    return lambda *arrays: mapped(*jax.reshard(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs)))


def as_auto(fn: Callable[..., Any], mesh: Any, out_specs: Sequence[Any]) -> Callable[..., Any]:
    """Wraps `fn`, which maps arrays to a list of arrays, so that it runs with the Explicit axes as Auto axes."""

    def call(*arrays: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(auto := made_auto(mesh)):
            results = fn(*_resharded(arrays, auto, ()))
        with jax.sharding.use_abstract_mesh(mesh):
            return [_resharded(x, mesh, spec) for x, spec in zip(results, out_specs, strict=True)]

    return call


def made_auto(mesh: Any) -> Any:
    """An abstract mesh, with its Explicit axes turned into Auto axes."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))


def batched[**P, R](*takes: int | None, gives: int = 1) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function that treats each matrix independently, but uses JAX operations with no Explicit rule.

    If a traced argument is on a mesh with Explicit axes, the function runs with those axes turned into Auto axes. Its
    results are then sharded along the batch axes as the arguments were. A layout, or its block CSR indices, counts as
    having one axis after the batch axes.

    Args:
        *takes: For each leading argument, the number of axes that its arrays have after the batch axes, or None to pass
            it through untouched.
        gives: That number for the first array of the result. The other arrays have the same number of batch axes.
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
            batch = _joint_spec([pair for x, core in arrays if core != UNBATCHED for pair in _with_core_ranks(x, core)])
            auto = made_auto(mesh)
            with jax.sharding.use_abstract_mesh(auto):
                given: Any = [
                    x if core is None else _resharded(x, auto, ()) for x, core in zip(args, takes, strict=False)
                ]
                given += args[len(takes) :]
                result = fn(*given, **kwargs)
            x, core = _with_core_ranks(result, gives)[0]
            with jax.sharding.use_abstract_mesh(mesh):
                return _resharded(result, mesh, ((),) * (x.ndim - core - len(batch)) + batch)

        return on_auto_axes

    return decorate


def _with_core_ranks(tree: Any, core: int) -> list[tuple[Any, int]]:
    """Pairs each array of a pytree with its number of non-batch axes. One index array stands for each layout."""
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
    """The number of shards that each axis of `x` may have.

    XLA decides where Auto mesh axes go, so their devices are counted towards the first axes that they divide.
    """
    mesh, parts = jax.typeof(x).sharding.mesh, []
    unplaced = count(mesh, mesh.auto_axes)
    for size, axes in zip(x.shape, spec_of(x), strict=True):
        taken = math.gcd(size // count(mesh, axes), unplaced)
        parts.append(count(mesh, axes) * taken)
        unplaced //= taken
    return tuple(parts)


def argsort(keys: Any, *, descending: bool = False) -> jax.Array:
    """A stable int32 argsort. Under `shard_map`, `jnp.argsort` wrongly marks its result as equal on all devices."""
    return varying_alike(jnp.argsort(keys, stable=True, descending=descending).astype(jnp.int32), keys)[0]


def top_k(values: jax.Array, k: int) -> jax.Array:
    """The indices that `lax.top_k` gives. XLA all-gathers that operation's input, so on a mesh this sorts instead."""
    mesh = jax.typeof(values).sharding.mesh
    if count(mesh, mesh.auto_axes + mesh.explicit_axes) == 1:
        return jax.lax.top_k(values, k)[1]
    return _argsort_descending(values)[..., :k]


@batched(1)
def _argsort_descending(values: jax.Array) -> jax.Array:
    return argsort(values, descending=True)
