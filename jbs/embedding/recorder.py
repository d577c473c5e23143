"""Records the embedding requests of some steps of a running training loop, as a trace file."""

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
from jbs.core import contexts
from jbs.embedding import archive
from jbs.embedding.files import on_host, require_unbatched
from jbs.embedding.request import Request, checked
from jbs.embedding.validation import check_offsets
from jbs.io import atomic
from jbs.io.files import checked_path
from jbs.sparse.targets import as_int32


class Recorder:
    """A context manager that saves the requests of steps `start` to `start + count - 1`, for `load_requests`.

    The file is written when the block exits, with the requests in step order. It is also written if the loop raises an
    error after some requests have been recorded. A jitted function is traced again inside the block.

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
        self._file, self._block = contextlib.ExitStack(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("a Recorder can be entered only once")
        # A path that cannot be written fails now, before the loop has run.
        self._temporary = self._file.enter_context(atomic.replacing(self._path))
        self._block.enter_context(contexts.recorder(object()))
        self._was_entered, self._captured = True, {}
        return self

    def record(self, step: ArrayLike, request: Request) -> None:
        """Records `request` if `step` is one of the steps to save. Both arguments may be traced.

        The request is copied to the host only in those steps. If a step records several distinct requests, as it does
        under `vmap`, all are kept. After the `with` block has exited, this does nothing.
        """
        if not self._was_entered:
            raise RuntimeError("record works inside `with Recorder(...) as recorder:`, which writes the file")
        step, request = checks.dense_array("step", step), checked(request)
        if step.ndim or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be an integer scalar, got {step.dtype}{list(step.shape)}")
        require_unbatched(request)
        if not checks.is_traced(step, request):
            self._keep(step, request)
        elif self._captured is not None:
            step = as_int32(step)
            is_wanted = (step >= self._window.start) & (step < self._window.stop)
            request = jax.lax.stop_gradient(request)
            jax.lax.cond(is_wanted, lambda: jax.debug.callback(self._keep, step, request), lambda: None)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._block.close()
            jax.effects_barrier()
        finally:
            with self._lock:
                captured, self._captured = self._captured or {}, None
            if error is not None and not captured:  # Keep any older file rather than write an empty one.
                self._file.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
            else:
                self._write(captured)

    def _keep(self, step: Any, request: Request) -> None:
        if self._captured is None or int(step) not in self._window:
            return
        request = on_host(request)
        with self._lock:
            kept = [] if self._captured is None else self._captured.setdefault(int(step), [])
            # Skip duplicates, because `jax.checkpoint` runs a step twice.
            if not any(_are_equal(request, other) for other in kept):
                kept.append(request)

    def _write(self, captured: dict[int, list[Request]]) -> None:
        messages, requests = [], []
        if self._window and not captured:
            messages.append(
                f"no step from {self._window[0]} to {self._window[-1]} ran, or its function was compiled for another "
                "recorder, either ahead of time or in another thread"
            )
        for step in sorted(captured):
            for request in captured[step]:
                try:
                    check_offsets(request.offsets, len(request.indices))
                except ValueError as error:
                    messages.append(f"in step {step}, {error}, so its bags are saved as lookups read them")
                    request = _with_valid_offsets(request)
                requests.append(request)
        with self._file:
            archive.write(self._temporary, requests)
        for message in messages:
            warnings.warn(f"recording {self._path!r}: {message}", stacklevel=3)


def _are_equal(a: Request, b: Request) -> bool:
    (ours, shape), (theirs, other_shape) = jax.tree.flatten(a), jax.tree.flatten(b)
    return [shape, *(x.tobytes() for x in ours)] == [other_shape, *(x.tobytes() for x in theirs)]


def _with_valid_offsets(request: Request) -> Request:
    """Rewrites a request with bad offsets as a valid one that has the same bags as a lookup would read."""
    offsets = np.maximum.accumulate(request.offsets.clip(0, len(request.indices)))
    indices, weights = jax.tree.map(lambda x: np.roll(x, -offsets[0]), (request.indices, request.weights))
    indices[offsets[-1] - offsets[0] :] = -1
    return dataclasses.replace(request, indices=indices, offsets=offsets - offsets[0], weights=weights)
