"""Runs one rank's program on one GPU. Nothing is sent: each collective hands back the buffer that it was given.

Only the integers in that buffer change, to what a peer would have sent. The kernels then have that rank's work.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.sharding.workloads import DEVICES


@contextlib.contextmanager
def _collectives(**replacements: Any) -> Iterator[None]:
    def axis_size(axes: Any) -> int:
        return DEVICES if axes else 1

    with mock.patch.multiple(jax.lax, axis_size=axis_size, axis_index=lambda _: jnp.int32(0), **replacements):
        yield


def in_a_ring(order: np.ndarray) -> contextlib.AbstractContextManager[None]:
    """`order` has all the ranks' positions, and those that the program gets say which rank it is."""

    def ppermute(sent: Any, _: Any, pairs: list[tuple[int, int]]) -> Any:
        if not isinstance(sent, list):
            return jax.lax.optimization_barrier(sent)
        sender = jnp.asarray(np.roll(order, pairs[0][1] * len(order) // DEVICES)[np.argsort(order)])
        return [sender[positions] for positions in sent]

    return _collectives(ppermute=ppermute)


def among_experts(own: int) -> contextlib.AbstractContextManager[None]:
    """The rank's `own` experts stand in for those of each peer."""

    def all_to_all(x: jax.Array, *_: Any, **__: Any) -> jax.Array:
        if x.dtype == jnp.int32:
            peers = jnp.arange(len(x))[:, None] // (len(x) // DEVICES)
            return x - peers * own
        return jax.lax.optimization_barrier(x)

    return _collectives(all_to_all=all_to_all, pmax=lambda x, _: x)
