"""`jbs.selected_attention` and `jbs.top_keys`: attention to keys that are chosen for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.core import backends
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.masks.mask import MaskLike
from jbs.ops.attention.problem import Structure, fold_heads
from jbs.ops.attention.selected.arguments import MAX_SELECTED, SelectedArguments, checked_block, checked_pooling
from jbs.ops.attention.selected.operations import SelectedAttention, TopKeys
from jbs.ops.attention.selected.problem import ScoringProblem, SelectedProblem


def selected_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    indices: ArrayLike,
    *,
    block: int = 1,
    mask: MaskLike | None = None,
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    scale: ArrayLike | None = None,
    value_size: int | None = None,
    precision: Any = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention in which each token sees only the keys, or blocks of keys, that it lists.

    A query that sees no key gives 0. `q`, `k`, `v` and `scale` have gradients.

    Args:
        q: `[..., T, N, H]`, in float32, bfloat16 or float16. `H` is at most 576.
        k: `[..., S, K, H]`, where `K` divides `N`.
        v: `[..., S, K, Hv]`, where `Hv` is at most 512. With None, the values are the keys' first channels, as in MLA.
        indices: `[..., T, K, n]` integers, or `[..., T, 1, n]` if all heads share them. Index `b` stands for the keys
            from `b * block` up to `(b + 1) * block`. Their order is free, and a repeat counts once. An index that is
            negative or past the last key is ignored.
        block: A power of two from 1 to 128.
        mask: A mask from `jbs.masks` that a selected key must pass too. It cannot be a layout, a boolean array of
            queries by keys, or `from_fn`. It cannot differ between the query heads that share a key head.
        is_causal: ANDs `masks.causal()` into the mask.
        q_offset: The position of the first query among the keys, a scalar or `[...]`. It may be traced.
        scale: A scalar, by default `1 / sqrt(H)`.
        value_size: With `v=None`, how many of the keys' channels are the values.
        precision: For float32, as in `jnp.matmul`.
        return_lse: Also returns the float32 `[..., T, N]` log-sum-exp of the scores.

    Returns:
        `[..., T, N, Hv]` in the dtype of `q`, or that and the log-sum-exp.

    Example:
        >>> q, k, v = jnp.zeros((2, 1, 8)), jnp.zeros((6, 1, 8)), jnp.arange(6.0).reshape(6, 1, 1)
        >>> jbs.selected_attention(q, k, v, jnp.array([[[0, 5]], [[3, -1]]])).ravel()
        Array([2.5, 3. ], dtype=float32)
    """
    checked, block = SelectedArguments(q, k, v, value_size, resolve_precision(precision)), checked_block(block)
    lists, (factor, traced_scale) = checked.indices(indices, block), checked.scales(scale)
    problem = SelectedProblem(
        q=fold_heads(checked.q),
        k=fold_heads(checked.k),
        v=None if v is None else fold_heads(checked.v),
        rule=checked.shared_rule(mask, is_causal, checked.coordinates(q_offset, None, None)),
        scale=factor,
        traced_scale=traced_scale,
        heads=checked.heads,
        precision=checked.precision,
        indices=lists,
        block=block,
        value_size=checked.value_size,
    )
    structure, operands = Structure.of(problem)
    out, lse, _ = apply(SelectedAttention(backends.choice(), structure), *operands)
    return checked.results(out, lse, problem.head_dim_v, return_lse)


def top_keys(
    q: ArrayLike,
    k: ArrayLike,
    n: int,
    *,
    block: int = 1,
    stride: int | None = None,
    span: int | None = None,
    num_keys: int | None = None,
    mask: MaskLike | None = None,
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    weights: ArrayLike | None = None,
    relu: bool = False,
    lse: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    first: int = 0,
    local: int = 0,
    precision: Any = None,
) -> jax.Array:
    """The `n` keys, or blocks of keys, that each token scores highest, as indices for `selected_attention`.

    A row of `k` scores the sum of `q . k` over the query heads that share it. `relu` or `lse`, and then `weights`,
    change each head's term. Ties go to the lower index, and NaN ranks as infinity does. The scores
    of only a bounded number of tokens are stored at a time.

    Args:
        q: `[..., T, N, H]`, in float32, bfloat16 or float16. `H` is at most 576.
        k: `[..., C, K, H]`, where `K` divides `N`. With `block` over 1, each row sums up several keys, as a mean does.
        n: How many blocks each token keeps.
        block: The keys in a block, a power of two from 1 to 128.
        stride: Row `c` of `k` starts at key `c * stride`. It divides `block`, and by default equals it.
        span: The keys that a row sums up. It is a multiple of `stride`, and by default equals it. A block's score is
            the sum of its rows' scores, each counted once for each `stride` keys that the row has in the block.
        num_keys: The number of keys that the rows of `k` sum up. By default it is `C` if `span` is 1, and else `T`.
        mask: As in `selected_attention`, over the keys themselves. A token scores a row only if it sees both its first
            and its last key, so that hidden keys do not affect the choice. A block with no such row ranks last if the
            token sees its first or its last key, and is otherwise never kept for its score.
        is_causal: ANDs `masks.causal()` into the mask.
        q_offset: The position of the first query among the keys, a scalar or `[...]`. It may be traced.
        weights: `[..., T, N]` factors for the heads' terms.
        relu: Whether a negative term becomes 0.
        lse: The `[..., T, N]` log-sum-exp of attention to `k`. A term becomes the weight `exp(scale * q . k - lse)`.
        scale: A scalar, by default `1 / sqrt(H)`.
        first: How many blocks at the start are always kept, unless they lie after the token's own block. The start
            is the earliest block whose first or last key the token sees, so each packed document has its own.
        local: How many blocks that end with the token's own are always kept. These and `first` count towards `n`.
        precision: For float32, as in `jnp.matmul`.

    Returns:
        int32 `[..., T, K, n]`, ascending. A token with fewer than `n` blocks to choose from gets -1 after them.

    Example:
        >>> q, k = jnp.ones((4, 1, 1)), jnp.array([1.0, 3.0, 0.0, 2.0]).reshape(4, 1, 1)
        >>> jbs.top_keys(q, k, 2, is_causal=True)[:, 0].tolist()
        [[0, -1], [0, 1], [0, 1], [1, 3]]
    """
    pooling, count = checked_pooling(block, stride, span), checks.count("n", n, MAX_SELECTED)
    if checks.count("first", first) + checks.count("local", local) > count:
        raise ValueError(f"first and local count towards n, but are {first} and {local}, while n is {n}")
    if relu and lse is not None:
        raise ValueError("relu and lse are two kinds of score: pass only one of them")
    checked = SelectedArguments(q, k, None, 1, resolve_precision(precision))
    checked.pool(pooling, num_keys)
    checked.check_whole_groups()
    queries, (factor, traced_scale) = checked.q, checked.scales(scale)
    if lse is None and (traced_scale is not None or factor <= 0):  # Only its sign can change the order.
        sign = jnp.sign(factor if traced_scale is None else traced_scale.reshape(()))
        queries, traced_scale = queries * sign.astype(queries.dtype), None
    weights, lse = checked.per_query("weights", weights), checked.per_query("lse", lse)
    at = checked.coordinates(q_offset, None, None)
    problem = ScoringProblem(
        q=fold_heads(queries),
        k=fold_heads(checked.k),
        v=None,
        rule=checked.shared_rule(mask, is_causal, at),
        scale=factor,
        traced_scale=traced_scale,
        heads=checked.heads,
        precision=checked.precision,
        offsets=jnp.expand_dims(jnp.asarray(at.offset, jnp.int32), range(-4, 0)),
        relu=bool(relu),
        pooling=pooling,
        count=count,
        first=int(first),
        local=int(local),
        weights=weights,
        lse=lse,
    )
    structure, operands = Structure.of(problem)
    indices: jax.Array = apply(TopKeys(backends.choice(), structure), *jax.lax.stop_gradient(operands))
    return indices[..., 0, :, :].swapaxes(-3, -2)
