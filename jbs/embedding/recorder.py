"""Captures the requests of some steps of a running loop."""

import contextlib
import dataclasses
import os
import threading
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.embedding import archive
from jbs.embedding.files import on_host, require_one
from jbs.embedding.request import Request, checked
from jbs.embedding.validation import check_offsets
from jbs.io import atomic
from jbs.io.files import checked_path
from jbs.sparse.targets import as_int32


class Recorder:
    """A context manager that saves the requests of the steps from `start` to `start + count - 1`, for `load_requests`.

    The file is written on leaving the block, in the order of the steps, and also if the loop fails after some of them.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with jbs.embedding.Recorder(f"{folder}/trace.npz", start=3, count=2) as recorder:
        ...         train = jax.jit(lambda step, request: recorder.record(step, request))
        ...         for step in range(10):
        ...             train(step, jbs.embedding.Request(jnp.array([step]), jnp.array([0, 1])))
        ...     [request.indices.tolist() for request in jbs.embedding.load_requests(f"{folder}/trace.npz")]
        [[3], [4]]
    """

    def __init__(self, path: str | os.PathLike[str], start: int, count: int) -> None:
        self._path = checked_path(path)
        start = checks.count("start", start)
        self._window = range(start, checks.count("start + count", start + checks.count("count", count)))
        self._lock = threading.Lock()
        self._was_entered = False
        self._captured: dict[int, list[Request]] | None = None  # None unless open
        self._file = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("a Recorder can be entered only once")
        # A path that cannot be written fails now, before the loop has run.
        self._temporary = self._file.enter_context(atomic.replacing(self._path))
        self._was_entered, self._captured = True, {}
        return self

    def record(self, step: ArrayLike, request: Request) -> None:
        """Keeps `request` if `step` is in the window. Both may be traced. Only then is it copied to the host.

        A step keeps each different request that it records, as under `vmap`. After the block this does nothing.
        """
        if not self._was_entered:
            raise RuntimeError("record works inside `with Recorder(...) as recorder:`, which writes the file")
        step, request = checks.dense_array("step", step), checked(request)
        if step.ndim or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be an integer scalar, got {step.dtype}{list(step.shape)}")
        require_one(request)
        if not checks.is_traced(step, request):
            self._keep(step, request)
        elif self._captured is not None:
            step = as_int32(step)
            is_wanted = (step >= self._window.start) & (step < self._window.stop)
            request = jax.lax.stop_gradient(request)
            jax.lax.cond(is_wanted, lambda: jax.debug.callback(self._keep, step, request), lambda: None)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            jax.effects_barrier()
        finally:
            with self._lock:
                captured, self._captured = self._captured or {}, None
            if error is not None and not captured:  # An older file is worth more than an empty one.
                self._file.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
            else:
                self._write(captured)

    def _keep(self, step: Any, request: Request) -> None:
        if self._captured is None or int(step) not in self._window:
            return
        request = on_host(request)
        with self._lock:
            kept = [] if self._captured is None else self._captured.setdefault(int(step), [])
            # `jax.checkpoint` runs a step twice.
            if not any(_are_equal(request, other) for other in kept):
                kept.append(request)

    def _write(self, captured: dict[int, list[Request]]) -> None:
        notes, requests = [], []
        if self._window and not captured:
            notes.append(
                f"no step from {self._window[0]} to {self._window[-1]} ran, or its function was compiled before this "
                "recorder was entered; jax.clear_caches() makes it compile again"
            )
        for step in sorted(captured):
            for request in captured[step]:
                try:
                    check_offsets(request.offsets, len(request.indices))
                except ValueError as error:
                    notes.append(f"in step {step}, {error}, so its bags are saved as lookups read them")
                    request = _mended(request)
                requests.append(request)
        with self._file:
            archive.write(self._temporary, requests)
        for note in notes:
            warnings.warn(f"recording {self._path!r}: {note}", stacklevel=3)


def _are_equal(a: Request, b: Request) -> bool:
    (ours, shape), (theirs, other_shape) = jax.tree.flatten(a), jax.tree.flatten(b)
    return [shape, *(x.tobytes() for x in ours)] == [other_shape, *(x.tobytes() for x in theirs)]


def _mended(request: Request) -> Request:
    offsets = np.maximum.accumulate(request.offsets.clip(0, len(request.indices)))
    indices, weights = jax.tree.map(lambda x: np.roll(x, -offsets[0]), (request.indices, request.weights))
    indices[offsets[-1] - offsets[0] :] = -1
    return dataclasses.replace(request, indices=indices, offsets=offsets - offsets[0], weights=weights)
