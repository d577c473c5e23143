"""The one place where a kernel is launched."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from jax.experimental.xla_metadata import set_xla_metadata

from jbs.core import backends, callbacks, contexts, device
from jbs.launch.buffers import aligned, unsliced
from jbs.launch.config import LaunchConfig
from jbs.launch.patches import compiler

_MAX_PROGRAMS = 2**31 - 1
# The attribute under which each launch carries its kernel's name in the lowered program.
LABEL = "jbs_kernel"


class Mixed(NamedTuple):
    """The outputs of a kernel that updates some arrays in place, and writes others afresh."""

    in_place: Any
    fresh: Any


def launch(kernel: Any, *args: Any, out: Any, programs: int, config: LaunchConfig, **constants: Any) -> Any:
    """Runs `kernel` on a 1-D grid, since only the first axis of a CUDA grid can be larger than 65,535.

    Args:
        kernel: Takes `args`, a pointer for each leaf of `out`, then `CONFIG` and `constants` by name.
        *args: Arrays, Refs that the kernel may write to, TMA descriptors of either, tuples of these, or None.
        out: Either `ShapeDtypeStruct`s, for uninitialised outputs, or arrays of initial values, which the kernel takes
            as one argument and updates in place. A `Mixed` has both, and the kernel takes them in that order.
        programs: The size of the grid. It counts clusters if `config` uses them.
        config: The kernel's `CONFIG`, which also gives the number of warps and of pipeline stages.
        **constants: Hashable compile-time arguments.
    """
    if programs > _MAX_PROGRAMS:
        raise ValueError(f"{kernel.__name__} would need {programs:,} programs, over {_MAX_PROGRAMS:,}: split the batch")
    target, report = device.target(), contexts.report.value
    if programs > 0 and report is not None:
        report.kernels.add(kernel.__name__)
    if programs == 0 or report is not None:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), out)
    args = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array | jax.Ref) else jnp.asarray(leaf), args)
    constants = {"CONFIG": config, **constants}
    if isinstance(out, Mixed):
        return Mixed(*_run(kernel, args, out, programs, constants, target))
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(out)):
        return _run(kernel, args, Mixed(out, ()), programs, constants, target)[0]
    return _run(kernel, args, Mixed(None, out), programs, constants, target)[1]


def _run(kernel: Any, args: Any, out: Mixed, programs: int, constants: dict[str, Any], target: device.Device) -> Any:
    if backends.is_interpreted():
        from jbs.launch import interpreter  # Importing it starts a thread.

        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tuple(out))
        run = functools.partial(interpreter.run, kernel, programs, out.fresh, constants)
        with _labelled(kernel):
            return callbacks.call(run, shapes, out.in_place, *args)
    refs = jax.tree.map(jax.new_ref, out.in_place)
    fresh = _call(kernel, args if refs is None else (*args, refs), out.fresh, programs, constants, target)
    return jax.tree.map(jax.freeze, refs), fresh


def _labelled(kernel: Any) -> Any:
    return set_xla_metadata(**{LABEL: kernel.__name__})


def _ptx_version(capability: int) -> int | None:
    """A version that JAX's ptxas reads. Triton's default suits its own ptxas, which is newer but is never run.

    8.8 is that of CUDA 12.9, and 9.0 that of CUDA 13.0. A GPU that is newer than both gets Triton's default.
    """
    return 88 if capability <= 90 or capability in (100, 103, 120, 121) else 90 if capability == 110 else None


def _call(kernel: Any, args: Any, out: Any, programs: int, constants: dict[str, Any], target: device.Device) -> Any:
    """Launches through jax-triton, with guards against the faults of XLA's slice fusion that `buffers` describes.

    If the kernel writes through a Ref, none of its arguments may be a slice. No kernel may write into a slice.
    """
    refs = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Ref)]
    guard = unsliced if refs else aligned
    args = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Ref) else guard(leaf), args)
    for ref in refs:
        ref[...] = unsliced(ref[...])
    compiler.install()
    config, capability = constants["CONFIG"], (device.attached() or target).capability
    # Triton plans to stop fusing multiplies with adds by default.
    options: dict[str, Any] = {
        "maxnreg": config.maxnreg,
        "ptx_version": _ptx_version(capability),
        "enable_fp_fusion": True,
    }
    # Before compute capability 8.9 Triton would refuse even a pointer to E4M3, whose bytes a kernel can decode itself.
    options["supported_fp8_dtypes"] = ("fp8e4nv", "fp8e5")
    with _labelled(kernel):
        results = jax_triton.triton_call(
            *args,
            kernel=kernel,
            name=kernel.__name__,
            out_type=out,
            grid=programs,
            num_warps=config.num_warps,
            num_ctas=config.num_ctas,
            num_stages=config.num_stages,
            backend_options=options,
            compute_capability=capability,
            **constants,
        )
    for ref in refs:
        ref[...] = unsliced(ref[...])
    return jax.tree.map(unsliced, results)
