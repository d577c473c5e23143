"""Scores the rows of `k` for a chunk of tokens, and finds the best of each token's scores."""

import triton
import triton.language as tl

from jbs_kernels.attention.mask import visible_at
from jbs_kernels.attention.selected.rows import traced_scale
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import dot_tokens, gather_tokens, matrix_of, per_token
from jbs_kernels.common.constants import LOG2_E

_LARGEST = tl.constexpr(3.4028234663852886e38)
# `_ordered` of -inf, which marks a hidden score.
_HIDDEN = tl.constexpr(0x007FFFFF)


@triton.jit
def _is_scored(
    inputs: Inputs, batch_head: tl.tensor, tokens: tl.tensor, keys: tl.tensor, CALL: tl.constexpr, SCORING: tl.constexpr
) -> tl.tensor:
    """Whether the tokens see both ends of the spans that start at `keys`."""
    is_scored = visible_at(inputs, batch_head, tokens, keys, CALL)
    if SCORING.span > 1:
        is_scored &= visible_at(inputs, batch_head, tokens, tl.minimum(keys + SCORING.span, CALL.k.length) - 1, CALL)
    return is_scored


@triton.jit
def key_scores_kernel(
    raw_inputs: tl.tuple,
    per_query: tl.tuple,
    first_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    CALL: tl.constexpr,
    SCORING: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program sums a tile of `[matrices, tokens, rows of k]` over a group's heads, unless the mask hides it all.

    `per_query` points to (weights, lse). A hidden score is -inf, and the others are finite: NaN becomes the largest.
    """
    X: tl.constexpr = SCORING.summaries
    ACROSS: tl.constexpr = (X.length + CONFIG.block_n - 1) // CONFIG.block_n
    DOWN: tl.constexpr = (SCORING.tokens + CONFIG.block_m - 1) // CONFIG.block_m
    inputs, index = Inputs(*raw_inputs), tl.program_id(0)
    matrix, columns = index // (ACROSS * DOWN), index % ACROSS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)
    places = index // ACROSS % DOWN * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    queries, batch_head = tl.minimum(tl.load(first_ptr) + places, CALL.q.length), matrix * CALL.group
    local, tokens = places[:, None], queries[:, None]
    keys = tl.minimum(columns, X.length - 1)[None, :] * SCORING.stride
    acc = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    if tl.max(_is_scored(inputs, batch_head, tokens, keys, CALL, SCORING).to(tl.int32)) > 0:
        k = gather_tokens(inputs.k, X, batch_head, columns[:, None])
        factor = CALL.scale * LOG2_E * traced_scale(inputs, batch_head, SCORING.scale)
        for head in range(batch_head, batch_head + CALL.group):
            scores = dot_tokens(gather_tokens(inputs.q, CALL.q, head, tokens), k, CALL)
            if SCORING.lse is not None:
                lse = per_token(matrix_of(per_query[1], SCORING.lse, head, CALL.q.length), CALL.q, queries)
                scores = tl.exp2(scores * factor - lse[:, None] * LOG2_E)
            if SCORING.relu:
                scores = tl.maximum(scores, 0.0, tl.PropagateNan.ALL)
            if SCORING.weights is not None:
                weights = per_token(matrix_of(per_query[0], SCORING.weights, head, CALL.q.length), CALL.q, queries)
                scores *= weights[:, None]
            acc += scores
    acc = tl.where(acc < _LARGEST, tl.maximum(acc, -_LARGEST), _LARGEST)
    acc = tl.where(_is_scored(inputs, batch_head, tokens, keys, CALL, SCORING), acc, float("-inf"))
    pointers = scores_ptr + (matrix.to(tl.int64) * SCORING.tokens + local) * X.length + columns[None, :]
    tl.store(pointers, acc, (local < SCORING.tokens) & (columns < X.length)[None, :])


@triton.jit
def _ordered(scores_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads scores as unsigned integers that compare as they do."""
    scores = tl.load(scores_ptr + columns, columns < WIDTH, float("-inf"))
    bits = tl.where(scores == 0.0, 0.0, scores).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _count_from(scores_ptr: tl.tensor, held: tl.tensor, least: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    counts = (held >= least).to(tl.int32)
    if held.numel < WIDTH:
        for start in range(held.numel, WIDTH, held.numel):
            counts += (_ordered(scores_ptr, start + tl.arange(0, held.numel), WIDTH) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def top_k_kernel(
    scores_ptr: tl.tensor, indices_ptr: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Each program writes the columns of one row's `COUNT` largest scores in ascending order, and then -1.

    It finds a threshold one bit at a time. The row's first `block_n` scores stay in registers meanwhile.
    """
    scores_ptr += tl.program_id(0).to(tl.int64) * WIDTH
    indices_ptr += tl.program_id(0).to(tl.int64) * COUNT
    columns = tl.arange(0, CONFIG.block_n)
    held = _ordered(scores_ptr, columns, WIDTH)
    # `reaching` scores that are not hidden are at least `threshold`. In the end, `above` of them are greater.
    threshold, bit, above = tl.full((), 0, tl.uint32), tl.full((), 2**31, tl.uint32), 0
    reaching = _count_from(scores_ptr, held, threshold + (_HIDDEN + 1), WIDTH)
    while (bit != 0) & (reaching > COUNT):
        count = _count_from(scores_ptr, held, tl.maximum(threshold | bit, _HIDDEN + 1), WIDTH)
        if count >= COUNT:
            threshold, reaching = threshold | bit, count
        else:
            above = count
        bit >>= 1
    threshold = tl.maximum(threshold, _HIDDEN + 1)
    ties, written = tl.where(reaching > COUNT, COUNT - above, COUNT), 0
    for start in range(0, WIDTH, CONFIG.block_n):
        values = _ordered(scores_ptr, start + columns, WIDTH)
        is_kept = values >= threshold
        if reaching > COUNT:
            is_tie = (values == threshold).to(tl.int32)
            is_kept &= (is_tie == 0) | (tl.cumsum(is_tie, 0) <= ties)
            ties -= tl.sum(is_tie)
        tl.store(indices_ptr + (written - 1 + tl.cumsum(is_kept.to(tl.int32), 0)), start + columns, is_kept)
        written += tl.sum(is_kept.to(tl.int32))
    for start in range(written, COUNT, 32):
        tl.store(indices_ptr + start + tl.arange(0, 32), -1, start + tl.arange(0, 32) < COUNT)
