"""The one place where a kernel is launched."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jax.experimental.xla_metadata import set_xla_metadata

from jbs import backends
from jbs.backends import device, inspection
from jbs.backends.gpu import compiler
from jbs.backends.gpu.buffers import aligned, unsliced
from jbs_kernels.specs import Tiles

_MAX_PROGRAMS = 2**31 - 1


def launch(kernel: Any, *args: Any, out: Any, programs: int, tiles: Tiles, **constants: Any) -> Any:
    """Runs `kernel` on a 1-D grid, whose limit is the only one far above 65,535.

    Args:
        kernel: Takes `args`, a pointer for each leaf of `out`, then `TILES` and `constants` by name.
        *args: Arrays, Refs that the kernel may write to, TMA descriptors of either, tuples of these, or None.
        out: `ShapeDtypeStruct`s, where what the kernel does not write holds anything. Or arrays to start from,
            which the kernel takes as one argument and changes in place.
        programs: The size of the grid, in clusters if `tiles` has any.
        tiles: Also gives the number of warps and of pipeline stages.
        **constants: Hashable compile-time arguments.
    """
    if programs > _MAX_PROGRAMS:
        raise ValueError(f"{kernel.__name__} would need {programs:,} programs, over {_MAX_PROGRAMS:,}: split the batch")
    target = device.target()
    if programs == 0:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), out)
    args = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array | jax.Ref) else jnp.asarray(leaf), args)
    constants = {"TILES": tiles, **constants}
    is_in_place = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(out))
    if backends.process_choice() == "interpret":
        from jbs.backends import callbacks, interpreter

        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), out)
        run = functools.partial(interpreter.run, kernel, programs, shapes, constants)
        with _labelled(kernel):
            return callbacks.call(run, shapes, out if is_in_place else None, *args)
    if not is_in_place:
        return _call(kernel, args, out, programs, constants, target)
    result = jax.tree.map(jax.new_ref, out)
    _call(kernel, (*args, result), (), programs, constants, target)
    return jax.tree.map(jax.freeze, result)


def _labelled(kernel: Any) -> Any:
    return set_xla_metadata(**{inspection.LABEL: kernel.__name__})


def _call(kernel: Any, args: Any, out: Any, programs: int, constants: dict[str, Any], target: device.Device) -> Any:
    """A launch that writes through a Ref meets no slice at all, and none writes into one. `buffers` says why."""
    refs = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Ref)]
    place = unsliced if refs else aligned
    args = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Ref) else place(leaf), args)
    for ref in refs:
        ref[...] = unsliced(ref[...])
    compiler.install()
    tiles = constants["TILES"]
    with _labelled(kernel):
        results = jax_triton.triton_call(
            *args,
            kernel=kernel,
            name=kernel.__name__,
            out_type=out,
            grid=programs,
            num_warps=tiles.warps,
            num_ctas=tiles.cluster,
            num_stages=tiles.stages,
            backend_options={"maxnreg": tiles.registers},
            compute_capability=(device.attached() or target).capability,
            **constants,
        )
    for ref in refs:
        ref[...] = unsliced(ref[...])
    return jax.tree.map(unsliced, results)
