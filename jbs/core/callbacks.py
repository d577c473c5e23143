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
    """Acts as `jax.pure_callback`, but goes through the relay if one is active."""
    relay = contexts.relay.value
    if relay is None:
        return jax.pure_callback(fn, shapes, *args)
    (leaves, tree), (results, result_tree) = jax.tree.flatten(args), jax.tree.flatten(shapes)
    relay.targets.append(lambda *arrays: fn(*jax.tree.unflatten(tree, arrays)))
    target = "xla_ffi_python_cpu_callback"
    target_index, index = np.int32(len(relay.targets) - 1), np.uint64(relay.index)
    return jax.tree.unflatten(result_tree, jax.ffi.ffi_call(target, results)(target_index, *leaves, index=index))
