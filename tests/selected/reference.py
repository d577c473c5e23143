"""`selected_attention` and `top_keys` written densely from their definitions, in NumPy and float64."""

import numpy as np

LAST = -1e300  # the score of a block none of whose rows is scored


def wide(x):
    return np.asarray(x).astype(np.float64)


def listed(indices, block, num_keys):
    """`[..., T, G, S]`, true at the keys that `[..., T, G, n]` indices name."""
    return (wide(indices)[..., None] == np.arange(num_keys) // block).any(-2)


def summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def attention(q, k, v, visible, scale, dout, dlse):
    """The output, the log-sum-exp and the gradients, by name. `visible` broadcasts to `[..., T, K, S]`."""
    q, k, v, dout, dlse = map(wide, (q, k, v, dout, dlse))
    key_heads, group = k.shape[-2], q.shape[-2] // k.shape[-2]

    def by_head(x):
        """`[..., K, G, tokens, size]`, where `G` is 1 for keys and values."""
        return np.moveaxis(x.reshape(*x.shape[:-2], key_heads, x.shape[-2] // key_heads, x.shape[-1]), -4, -2)

    def by_token(x):
        x = np.moveaxis(x, -2, -4)
        return x.reshape(*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1])

    products = by_head(q) @ by_head(k).mT
    scores = np.where(visible.swapaxes(-3, -2)[..., None, :, :], products * scale, -np.inf)
    scores = np.broadcast_to(scores, (*dout.shape[:-3], key_heads, group, *scores.shape[-2:]))
    lse = np.logaddexp.reduce(scores, -1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(lse == -np.inf, 0, lse))
    dweights = by_head(dout) @ by_head(v).mT
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True) + by_head(dlse[..., None]))
    return {
        "out": by_token(weights @ by_head(v)),
        "lse": by_token(lse)[..., 0],
        "q": summed_to(by_token(dscores @ by_head(k) * scale), q.shape),
        "k": summed_to(by_token((dscores.mT @ by_head(q) * scale).sum(-3, keepdims=True)), k.shape),
        "v": summed_to(by_token((weights.mT @ by_head(dout)).sum(-3, keepdims=True)), v.shape),
        "scale": (dscores * products).sum(),
    }


def block_scores(q, k, visible, *, block=1, stride=None, span=None, weights=None, relu=False, lse=None, scale=1):
    """`[..., T, K, blocks]` scores, and which blocks may be kept for them. `visible` is `[..., T, S]`."""
    q, k, stride = wide(q), wide(k), stride or block
    span, num_keys, key_heads = span or stride, visible.shape[-1], k.shape[-2]
    terms = np.einsum("...tnh,...cnh->...tnc", q, k.repeat(q.shape[-2] // key_heads, -2)) * scale
    if lse is not None:
        terms = np.exp(terms - wide(lse)[..., None])
    if relu:
        terms = np.maximum(terms, 0)
    if weights is not None:
        terms = terms * wide(weights)[..., None]
    rows = terms.reshape(*terms.shape[:-2], key_heads, q.shape[-2] // key_heads, k.shape[-3]).sum(-2)
    starts = np.arange(k.shape[-3]) * stride

    def sees_ends(starts, length):
        return visible[..., None, starts], visible[..., None, np.minimum(starts + length, num_keys) - 1]

    rows, is_scored = np.broadcast_arrays(rows, np.logical_and(*sees_ends(starts, span)))
    # The block axis comes first here, and has room for the spans that run past the last key.
    scores = np.zeros((-(-num_keys // block) + span, *rows.shape[:-1]))
    has_row = np.zeros(scores.shape, bool)
    for step in range(0, span, stride):
        np.add.at(scores, (starts + step) // block, np.moveaxis(np.where(is_scored, rows, 0), -1, 0))
        np.logical_or.at(has_row, (starts + step) // block, np.moveaxis(is_scored, -1, 0))
    scores, has_row = (np.moveaxis(x[:-span], 0, -1) for x in (scores, has_row))
    return np.where(has_row, scores, LAST), has_row | np.logical_or(*sees_ends(np.arange(0, num_keys, block), block))


def always_kept(positions, num_blocks, block, first=0, local=0, is_eligible=True):
    """`[..., T, 1 or K, blocks]`, for the tokens at `[..., T]` positions. `is_eligible` is from `block_scores`."""
    own, blocks = positions[..., None, None] // block, np.arange(num_blocks)
    since_start = np.logical_or.accumulate(is_eligible | (blocks == own), -1).cumsum(-1)
    return (blocks <= own) & (((since_start > 0) & (since_start <= first)) | (own - blocks < local))


def best(scores, is_eligible, is_kept, n):
    """The `n` best blocks in ascending order, and then -1. The sort is stable, so ties go to the lower index."""
    (scores, is_eligible, is_kept), end = np.broadcast_arrays(scores, is_eligible, is_kept), scores.shape[-1]
    order = np.lexsort((-np.where(np.isnan(scores), np.inf, scores), ~is_eligible, ~is_kept))[..., :n]
    chosen = np.sort(np.where(np.take_along_axis(is_eligible | is_kept, order, -1), order, end))
    edges = [(0, 0)] * (chosen.ndim - 1) + [(0, n - chosen.shape[-1])]
    return np.pad(np.where(chosen == end, -1, chosen), edges, constant_values=-1)
