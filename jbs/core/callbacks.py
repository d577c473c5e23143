"""Host callbacks, through which a compiled program calls Triton's interpreter.

On Auto mesh axes, the per-device program is traced while XLA compiles, which is too late to add a callback to the
executable. So one relay callback is added beforehand, and it forwards each call to the target whose index it is given.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbs.core import contexts


@dataclasses.dataclass(frozen=True, eq=False)
class _Relay:
    index: int  # its position among the executable's callbacks
    targets: list[Callable[..., Any]]

    def __call__(self, target_index: np.ndarray, *leaves: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(jax.tree.leaves(self.targets[int(target_index)](*leaves)))


def relay_through(module: Any) -> Callable[[], Any]:
    """Adds a relay to a module that is being lowered. Returns a context in which `call` uses it."""
    relay = _Relay(len(module.host_callbacks), [])
    module.add_host_callback(relay)
    return functools.partial(contexts.relay, relay)


def call(fn: Callable[..., Any], shapes: Any, *args: Any) -> Any:
    """Acts as `jax.pure_callback`, but goes through the relay if one is active.

    JAX narrows 64-bit arrays if the callback's thread is outside `jax.enable_x64()`, so they cross as 32-bit words.
    """
    (leaves, tree), (results, result_tree) = jax.tree.flatten(args), jax.tree.flatten(shapes)
    dtypes = [x.dtype for x in leaves]

    def on_words(*arrays: Any) -> list[np.ndarray]:
        given = (np.asarray(x, order="C") for x in arrays)
        given = (x.view(dtype)[..., 0] if dtype.itemsize == 8 else x for x, dtype in zip(given, dtypes, strict=True))
        found = jax.tree.leaves(fn(*jax.tree.unflatten(tree, given)))
        return [x[..., None].view(np.uint32) if x.itemsize == 8 else x for x in found]

    words, result_words = [_as_words(x) for x in leaves], [jax.eval_shape(_as_words, x) for x in results]
    if (relay := contexts.relay.value) is None:
        found = jax.pure_callback(on_words, result_words, *words)
    else:
        relay.targets.append(on_words)
        target_index, index = np.int32(len(relay.targets) - 1), np.uint64(relay.index)
        found = jax.ffi.ffi_call("xla_ffi_python_cpu_callback", result_words)(target_index, *words, index=index)
    pairs = zip(found, results, strict=True)
    return jax.tree.unflatten(
        result_tree, (x if x.dtype == like.dtype else jax.lax.bitcast_convert_type(x, like.dtype) for x, like in pairs)
    )


def _as_words(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x
