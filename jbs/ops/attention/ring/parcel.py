"""`Parcel`: all that a step sends, with its floats in one array.

XLA overlaps only one transfer at a time with the kernels, and makes the device wait for any others.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parcel:
    """A pytree of `[..., T, K, width]` floats and `[..., T]` integers.

    The floats lie side by side along the last axis, so that the batch and the heads can stay sharded.
    """

    words: jax.Array  # uint32
    integers: list[jax.Array]
    tree: Any = dataclasses.field(metadata={"static": True})
    types: tuple[tuple[Any, int] | None, ...] = dataclasses.field(metadata={"static": True})  # floats' dtypes, widths

    @classmethod
    def of(cls, arrays: Any) -> Parcel:
        leaves, tree = jax.tree.flatten(arrays)
        types = tuple(None if jnp.issubdtype(x.dtype, jnp.integer) else (x.dtype, x.shape[-1]) for x in leaves)
        words = [_as_words(x) for x, kind in zip(leaves, types, strict=True) if kind]
        return cls(jnp.concatenate(words, -1), [x for x in leaves if jnp.issubdtype(x.dtype, jnp.integer)], tree, types)

    def opened(self) -> Any:
        leaves, integers, start = [], iter(self.integers), 0
        for kind in self.types:
            if kind is None:
                leaves.append(next(integers))
                continue
            dtype, width = kind
            stop = start + -(-width * dtype.itemsize // 4)
            leaves.append(self.words[..., start:stop].view(dtype)[..., :width])
            start = stop
        return self.tree.unflatten(leaves)


def _as_words(x: jax.Array) -> jax.Array:
    padding = -x.shape[-1] % max(4 // x.dtype.itemsize, 1)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]).view(jnp.uint32)
