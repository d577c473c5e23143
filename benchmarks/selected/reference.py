"""What the checked rows should hold, in NumPy, for the last key head of the last sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.selected.workloads import TAIL, Scorer, Workload

type ToNumpy = Callable[[Any], np.ndarray]  # takes an array of any library to the host, in float32

_FORCED = 10  # the standard score of a block that is always kept, and minus that of one that cannot be chosen
_CLEAR_ROWS = 8


def of_queries(work: Workload, x: Any, to_numpy: ToNumpy) -> np.ndarray:
    """The checked part of an array that is shaped like q."""
    return to_numpy(x[-1, work.checked_rows])[:, -work.group :]


def checked_part(work: Workload, results: Sequence[Any], to_numpy: ToNumpy) -> list[np.ndarray]:
    """Of the output alone, or of the gradients of q, k and any v."""
    return [of_queries(work, results[0], to_numpy), *(to_numpy(x[-1, -TAIL:, -1]) for x in results[1:])]


def _weights(q: np.ndarray, k: np.ndarray) -> np.ndarray:
    terms = np.exp(q @ k.T * q.shape[-1] ** -0.5)
    return terms / terms.sum(-1, keepdims=True)


def _token(q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, ...]:
    """The output of one token's heads on the keys that it sees, their weights, and the gradient of `q @ k.T`."""
    weights = _weights(q, k)
    out = weights @ v
    return out, weights, weights * (g @ v.T - (g * out).sum(-1, keepdims=True)) * q.shape[-1] ** -0.5


def _visible(work: Workload, blocks: np.ndarray, position: int) -> np.ndarray:
    keys = (blocks[:, None] * work.block + np.arange(work.block)).ravel()
    return keys[keys <= position]


def attention(work: Workload, arrays: Sequence[Any], indices: Any, to_numpy: ToNumpy) -> list[list[np.ndarray]]:
    """The `checked_part` of both passes, given q, k, v and a cotangent. With no indices, attention is dense."""
    q, g = (of_queries(work, x, to_numpy) for x in (arrays[0], arrays[3]))
    k = to_numpy(arrays[1][-1, :, -1])
    v = k[:, : work.value_size] if work.value_size else to_numpy(arrays[2][-1, :, -1])
    lists = None if indices is None else to_numpy(indices[-1, work.checked_rows])[:, -1].astype(int)
    out, dq, dk, dv = (np.zeros_like(x) for x in (g, q, k[-TAIL:], v[-TAIL:]))
    for row, position in enumerate(work.positions[work.checked_rows]):
        seen = slice(position + 1) if lists is None else _visible(work, lists[row], position)
        out[row], weights, dscores = _token(q[row], k[seen], v[seen], g[row])
        dq[row] = dscores @ k[seen]
        places = np.arange(TAIL - work.length, TAIL)[seen]
        in_tail = places >= 0
        dk[places[in_tail]] += dscores[:, in_tail].T @ q[row]
        dv[places[in_tail]] += weights[:, in_tail].T @ g[row]
    if work.value_size:
        dk[:, : work.value_size] += dv
    return [[out], [dq, dk] if work.value_size else [dq, dk, dv]]


def _finished(scorer: Scorer, position: int) -> int:
    """How many summaries a token sees."""
    return (position + 1 - scorer.span) // scorer.stride + 1


def _block_scores(scorer: Scorer, terms: np.ndarray, position: int) -> np.ndarray:
    """Standard scores of the blocks, from each head's terms for the finished summaries. A last entry is for -1."""
    work, own = scorer.work, position // scorer.work.block
    strides = np.convolve(terms.sum(0), np.ones(scorer.span // scorer.stride))
    sums = np.add.reduceat(strides, np.arange(0, len(strides), work.block // scorer.stride))
    scores = np.full(work.length // work.block + 1, -_FORCED, np.float32)
    scores[: len(sums)] = (sums - sums.mean()) / (sums.std() or 1)
    scores[: scorer.first] = scores[max(own + 1 - scorer.local, 0) : own + 1] = _FORCED
    return scores


def block_scores(scorer: Scorer, q: Any, k: Any, per_query: Any, to_numpy: ToNumpy) -> np.ndarray:
    """The standard scores of the blocks, for each token of the tail."""
    work, scores = scorer.work, []
    (q, per_query), k = (of_queries(work, x, to_numpy)[-TAIL:] for x in (q, per_query)), to_numpy(k[-1, :, -1])
    for query, values, position in zip(q, per_query[..., None], work.positions[-TAIL:], strict=True):
        terms = query @ k[: _finished(scorer, position)].T * work.size**-0.5
        if scorer.per_query == "lse":
            terms = np.exp(terms - values)
        if scorer.relu:
            terms = np.maximum(terms, 0)
        scores.append(_block_scores(scorer, terms * values if scorer.per_query == "weights" else terms, position))
    return np.stack(scores)


def layer(scorer: Scorer, window: int, arrays: Sequence[Any], to_numpy: ToNumpy) -> tuple[np.ndarray, list[np.ndarray]]:
    """The checked rows whose selection is furthest from a tie, and the gradients of their queries and gates.

    `arrays` are q, the branches' keys, their values, a cotangent and the gates. The summaries must be means.
    """
    work, dtype = scorer.work, arrays[0].dtype
    q, g, gates = (of_queries(work, arrays[n], to_numpy) for n in (0, 3, 4))
    keys, values = ([to_numpy(x[-1, :, -1]) for x in branches] for branches in arrays[1:3])
    for branches in (keys, values):
        spans = np.lib.stride_tricks.sliding_window_view(branches[0], scorer.span, 0)[:: scorer.stride]
        branches[0] = to_numpy(spans.mean(-1).astype(dtype))
    dq, dgates, margins = np.zeros_like(q), np.zeros_like(gates), []
    for row, position in enumerate(work.checked_rows):
        finished = slice(_finished(scorer, position))
        scores = _block_scores(scorer, _weights(q[row], keys[0][finished]), position)
        order = np.argsort(-scores)
        margins.append(scores[order[work.count - 1]] - scores[order[work.count]])
        latest = slice(max(position + 1 - window, 0), position + 1)
        for n, seen in enumerate((finished, _visible(work, order[: work.count], position), latest)):
            out, _, dscores = _token(q[row], keys[n][seen], values[n][seen], g[row])
            dq[row] += gates[row, :, n, None] * (dscores @ keys[n][seen])
            dgates[row, :, n] = (out * g[row]).sum(-1)
    clear = np.argsort(margins)[-_CLEAR_ROWS:]
    return clear, [dq[clear], dgates[clear]]
