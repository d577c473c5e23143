"""Two published kinds of sparse attention, each as a choice of keys followed by attention to them."""

import jax
import jax.numpy as jnp

import jbs


def moba(q: jax.Array, k: jax.Array, v: jax.Array, *, block: int, num_blocks: int) -> jax.Array:
    """Causal Mixture of Block Attention, after Lu et al., 2025. Returns `[..., T, N, Hv]`.

    Each query head attends to its token's own block, and to the earlier blocks whose mean key it scores highest.

    Args:
        q: `[..., T, N, H]`, of any length.
        k: `[..., T, K, H]`, where `K` divides `N`.
        v: `[..., T, K, Hv]`.
        block: The keys in a block, a power of two up to 128.
        num_blocks: The blocks that a head attends to, its token's own included.
    """
    # Query heads that share a key head would also share their choice, and in MoBA each makes its own.
    k, v = (jnp.repeat(x, q.shape[-2] // k.shape[-2], axis=-2) for x in (k, v))
    *batch, length, heads, size = k.shape
    whole = length // block  # A last, shorter block needs no mean, since only its own tokens see it.
    means = k[..., : whole * block, :, :].reshape(*batch, whole, block, heads, size).mean(-3)
    indices = jbs.top_keys(q, means, num_blocks, block=block, is_causal=True, local=1)
    return jbs.selected_attention(q, k, v, indices, block=block, is_causal=True)


def deepseek_sparse_attention(
    q: jax.Array,
    latent: jax.Array,
    index_q: jax.Array,
    index_k: jax.Array,
    index_weights: jax.Array,
    *,
    num_selected: int,
    value_size: int,
    scale: float,
) -> jax.Array:
    """The causal sparse attention of DeepSeek-V3.2. Returns `[..., T, N, value_size]`.

    The indexer scores key `s` for token `t` as `sum_j index_weights[t, j] * relu(index_q[t, j] . index_k[s])`, and all
    heads attend to the `num_selected` best keys. The indexer gets no gradient: the paper gives it a loss of its own.

    Args:
        q: `[..., T, N, H]`, with MLA's projection from the latent to the keys absorbed into it.
        latent: `[..., T, H]`, the keys of all heads. Its first `value_size` channels are also their values.
        index_q: `[..., T, J, D]`, the indexer's queries.
        index_k: `[..., T, D]`, its keys.
        index_weights: `[..., T, J]`, the weights of its heads.
        scale: The factor of attention's scores, which follows the size of a head before the projection is absorbed.
    """
    keys, scorer_keys = latent[..., None, :], index_k[..., None, :]
    indices = jbs.top_keys(index_q, scorer_keys, num_selected, weights=index_weights, relu=True, is_causal=True)
    return jbs.selected_attention(q, keys, None, indices, scale=scale, value_size=value_size)
