"""Every operation, at sizes that take each of its kernels on a Hopper GPU. A new one needs an entry in `CASES`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from jbs import embedding, masks, mx4
from jbs.ops.common.random_bits import murmur_mix
from jbs.ops.matmul.api import linear
from tests.attention.reference import dense_attention
from tests.embedding.reference import adagrad
from tests.moe.reference import dense_moe
from tests.output_layer.reference import dense_cross_entropy, dense_log_probs
from tests.rowwise.reference import dense_softmax
from tests.support.reference import Pattern


@dataclasses.dataclass
class Case:
    """
    Attributes:
        fn: From arrays to an array or a tuple of them.
        reference: The same in plain JAX. It is given float64.
        arguments: For each array, a function that draws it from a NumPy generator.
        kernels: Those of `fn` and its gradients, without "_kernel".
        backend: "portable" keeps the work from Hopper's fast path.
        has_gradient: Whether to check those of the floating arguments.
        looseness: Multiplies the tolerance, for what is rounded more than once.
    """

    fn: Callable
    reference: Callable
    arguments: list[Callable]
    kernels: str
    backend: str = "triton"
    has_gradient: bool = True
    looseness: float = 1

    @property
    def needs_hopper(self):
        return any(name.startswith(("hopper_", "spmm_multi_tile", "spgemm")) for name in self.kernels.split())


def normal(*shape, dtype="float32"):
    return lambda rng: rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def half(*shape):
    return normal(*shape, dtype="bfloat16")


def integers(limit, *shape):
    return lambda rng: rng.integers(limit, size=shape, dtype=np.int32)


class Matrix:
    """A random pattern of whole blocks, with plain JAX to move between its blocks and the dense matrix."""

    def __init__(self, shape, block, density, dynamic=False, seed=0):
        self.pattern = Pattern.random(np.random.default_rng(seed), shape, block, density, dynamic)
        self.layout = self.pattern.layout
        self.shape = (self.layout.capacity, block, block)

    def sparse(self, blocks):
        return jbs.BlockSparse(blocks, self.layout)

    def dense(self, blocks):
        rows, columns = np.nonzero(self.pattern.mask)
        tiled = jnp.zeros((*blocks.shape[:-3], *self.pattern.mask.shape, *self.shape[1:]), blocks.dtype)
        tiled = tiled.at[..., rows, columns, :, :].set(blocks[..., : len(rows), :, :])
        return tiled.swapaxes(-3, -2).reshape(*blocks.shape[:-3], *self.pattern.shape)

    def blocks(self, dense):
        (rows, columns), (height, width), block = np.nonzero(self.pattern.mask), self.pattern.mask.shape, self.shape[1]
        tiled = dense.reshape(*dense.shape[:-2], height, block, width, block).swapaxes(-3, -2)
        unused = [(0, 0)] * (dense.ndim - 2) + [(0, self.shape[0] - len(rows)), (0, 0), (0, 0)]
        return jnp.pad(tiled[..., rows, columns, :, :], unused)

    @property
    def stored(self):
        return self.dense(jnp.ones(self.shape, bool))


def attention(
    q, kv, kernels, visible, mask=lambda: None, data=(), backend="triton", dtype="bfloat16", values=None, **options
):
    """A token's heads make one row. The gradient of a single head can cancel to less than its rounding error."""
    shapes = q, kv, (*kv[:-1], values or kv[-1])

    def by_head(*arrays):
        return [x.reshape(shape) for x, shape in zip(arrays, shapes, strict=True)]

    def reference(*x):
        """One key head at a time, since all the workers share one GPU's memory."""
        groups = [jnp.stack(jnp.split(array, kv[-2], -2)) for array in by_head(*x[:3])]
        results = jax.lax.map(jax.checkpoint(lambda group: dense_attention(*group, visible(*x[3:]))[0]), groups)
        return jax.lax.collapse(jnp.moveaxis(results, 0, -3), -3)

    return Case(
        lambda *x: jax.lax.collapse(jbs.attention(*by_head(*x[:3]), mask(*x[3:]), **options), -2),
        reference,
        [*(normal(*shape[:-2], shape[-2] * shape[-1], dtype=dtype) for shape in shapes), *data],
        kernels,
        backend,
        looseness=3 if dtype == "bfloat16" else 300,  # TF32 is four times as fine, and float32's tolerance 500 times.
    )


def causal(length):
    return jnp.tri(length, dtype=bool)


def documents(rng):
    return np.cumsum(rng.random(2048) < 1 / 300, dtype=np.int32)


def programmable(options, arguments, kernels, visible=lambda *_: True, size=64, **others):
    """Attention on the fast path. `options` turns the other arguments into options that jbs and the reference share."""
    shape = (1024, 34, size)

    def ours(*x):
        given = options(*x[3:]) | {name: make(*x[3:]) for name, make in others.items()}
        given.pop("kept", None)
        return jax.lax.collapse(jbs.attention(*(array.reshape(shape) for array in x[:3]), **given), -2)

    def reference(*x):
        return jax.lax.collapse(
            dense_attention(*(array.reshape(shape) for array in x[:3]), visible(*x[3:]), **options(*x[3:]))[0], -2
        )

    return Case(ours, reference, [*[half(1024, 34 * size)] * 3, *arguments], f"{TWO_PASSES} {kernels}", looseness=4)


def learned_scores(table, gates):
    def score_mod(score, b, h, i, j):
        return score + table[h, jnp.clip(i - j, -8, 7) + 8] + table[h, i * j % 16] / 4 - gates[h, j] / 4

    return {"score_mod": score_mod, "softcap": 5.0}


def kept_by_dropout():
    """What a rate of 1/4 multiplies the weights by, if all heads share the pattern."""
    seeds = jax.random.bits(jax.random.key(0), (2, 1), jnp.uint32)
    rows, columns = murmur_mix(seeds ^ jnp.arange(1024, dtype=jnp.uint32)[None]) | 1
    return jnp.where(rows[:, None] * columns[None] >= 2**30, 4 / 3, 0)


def paged(kernels, counts, heads=(8, 2), size=128, value_size=None, cached="bfloat16", backend="triton"):
    """A step of serving: appends keys, then attends. Four sequences have those `counts` of new tokens, in any order."""
    tokens, pool = sum(counts or [4]), (4 * 128, 16, heads[1], size)

    def starts_of(order):
        return jnp.cumulative_sum(jnp.array(counts or [1] * 4, jnp.int32)[order], include_initial=True)

    def ours(q, new, k_pages, v_pages, table, lengths, order):
        tables = table, lengths + 500, starts_of(order) if counts else None
        k_pages, v_pages = jbs.append_to_pages(k_pages.astype(cached), new, *tables), v_pages.astype(cached)
        return jbs.paged_attention(q, k_pages, None if value_size else v_pages, *tables, value_size=value_size)

    def reference(q, new, k_pages, v_pages, table, lengths, order):
        starts, rows, out = starts_of(order), jnp.arange(tokens), 0
        for s in range(4):
            is_own, i = (starts[s] <= rows) & (rows < starts[s + 1]), rows + lengths[s] + 500 - starts[s + 1]
            k, v = (jax.lax.collapse(x[table[s]], 0, 2) for x in (k_pages, v_pages))
            k = k.at[jnp.where(is_own, i, len(k))].set(new, mode="drop")
            v = k[..., :value_size] if value_size else v
            out += dense_attention(q, k, v, is_own[:, None] & (jnp.arange(len(k)) <= i[:, None]))[0]
        return out

    def stored(*shape):
        return lambda rng: normal(*shape, dtype=cached)(rng).astype(jnp.bfloat16)

    def shuffled(*shape):
        return lambda rng: rng.permutation(math.prod(shape)).astype(np.int32).reshape(shape)

    arrays = [half(tokens, heads[0], size), stored(tokens, *pool[2:]), stored(*pool), stored(*pool)]
    tables = [shuffled(4, 128), integers(1549, 4), shuffled(4)]
    return Case(ours, reference, arrays + tables, f"paged_work_list paged_merge {kernels}", backend, False, 2)


def selected(q, k, n, kernels, block=1, value_size=None):
    """Attention to random indices, of which some repeat and some are out of range. A token's heads make one row."""
    shapes, blocks = (q, k) if value_size else (q, k, k), -(-k[0] // block)

    def by_head(arrays):
        return [x.reshape(shape) for x, shape in zip(arrays, shapes, strict=True)]

    def ours(indices, length, *arrays):
        q, k, v = [*by_head(arrays), None][:3]
        options = {"block": block, "mask": masks.lengths(kv=len(k) - length), "value_size": value_size}
        return jax.lax.collapse(jbs.selected_attention(q, k, v, indices - 1, **options), -2)

    def reference(indices, length, *arrays):
        q, k, *v = by_head(arrays)
        keys = jnp.arange(len(k))
        visible = listed(indices - 1, blocks)[..., keys // block] & (keys < len(k) - length)
        return jax.lax.collapse(by_key_head(q, k, v[0] if v else k[..., :value_size], visible), -2)

    arrays = [half(length, heads * size) for length, heads, size in shapes]
    return Case(ours, reference, [integers(blocks + 2, q[0], k[1], n), integers(50), *arrays], kernels, looseness=3)


def listed(indices, size):
    """`[K, T, size]`, true at the `[T, K, n]` indices that are in range."""
    rows, heads, _ = jnp.indices(indices.shape, sparse=True)
    empty = jnp.zeros((indices.shape[1], len(indices), size), bool)
    return empty.at[heads, rows, indices].set(True, mode="drop", wrap_negative_indices=False)


def by_key_head(q, k, v, visible):
    groups = [jnp.stack(jnp.split(x, len(visible), -2)) for x in (q, k, v)]
    results = jax.lax.map(jax.checkpoint(lambda x: dense_attention(*x)[0]), (*groups, visible))
    return jax.lax.collapse(jnp.moveaxis(results, 0, -3), -3, -1)


def attention_to_top_keys():
    """A step of decoding. Small integers give exact scores, so the reference keeps the same keys."""

    def ours(q, k, v, offset):
        common = {"is_causal": True, "q_offset": offset + 2000}
        return jbs.selected_attention(q, k, v, jbs.top_keys(q, k, 512, relu=True, **common), **common)

    def reference(q, k, v, offset):
        scores = jax.nn.relu(jnp.einsum("tkgh,skh->tkgs", q.reshape(4, 2, 8, 64), k)).sum(2)
        is_past = jnp.arange(4096) <= offset + 2000 + jnp.arange(4)[:, None, None]
        return by_key_head(q, k, v, listed(jnp.argsort(jnp.where(is_past, -scores, jnp.inf))[..., :512], 4096))

    def whole(*shape):
        return lambda rng: rng.integers(-2, 3, shape).astype(jnp.bfloat16)

    arguments = [whole(4, 16, 64), whole(4096, 2, 64), half(4096, 2, 64), integers(2000)]
    kernels = "key_scores top_k selected_keys selected_by_token attention_merge"
    return Case(ours, reference, arguments, kernels, has_gradient=False, looseness=2)


def product(rows, w, kernels, backend="triton"):
    arguments = [half(rows, w.pattern.shape[0]), half(*w.shape)]
    return Case(lambda x, b: x @ w.sparse(b), lambda x, b: x @ w.dense(b), arguments, kernels, backend)


def ragged(rows, size, kernels, backend="triton"):
    def reference(x, w, sizes):
        group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(rows), side="right")
        return sum(jnp.where(group[:, None] == number, x @ matrix, 0) for number, matrix in enumerate(w))

    arguments = [half(rows, size), half(10, size, size), integers(rows // 10, 10)]
    return Case(jbs.ragged_dot, reference, arguments, kernels, backend)


def initialised(*shape):
    """bfloat16 matrices that keep the size of what they multiply."""
    return lambda rng: (normal(*shape)(rng) / shape[-2] ** 0.5).astype(jnp.bfloat16)


def or_negative(limit, *shape):
    """A fifth are negative."""
    return lambda rng: rng.integers(-limit // 4, limit, shape, dtype=np.int32)


def output_layer(tokens, features, classes, kernels, backend="triton", is_loss=False):
    """The loss is rounded to bfloat16, because its tangent comes from gradients of that precision."""

    def loss(fn, hidden, weight, bias, labels):
        return fn(hidden, weight, labels, bias=bias, z_loss=1e-3)[None].astype(hidden.dtype)

    def log_probs(fn, hidden, weight, bias, labels):
        return fn(hidden, weight, labels, bias=bias, temperature=0.7, return_entropy=True)

    fns = (jbs.linear_cross_entropy, dense_cross_entropy) if is_loss else (jbs.linear_log_probs, dense_log_probs)
    arguments = [half(tokens, features), initialised(features, classes), half(classes), or_negative(classes, tokens)]
    return Case(*(functools.partial(loss if is_loss else log_probs, fn) for fn in fns), arguments, kernels, backend)


def experts(tokens, count, size, kernels, backend="triton"):
    arguments = [
        half(tokens, size),
        or_negative(count, tokens, 4),
        half(tokens, 4),
        *[initialised(count, size, size)] * 3,
    ]
    return Case(jbs.moe, dense_moe, arguments, f"count_experts sort_experts lookup {kernels}", backend, looseness=3)


def router():
    """Small integers give exact logits, so the reference chooses the same experts, and breaks ties alike."""

    def ours(x, matrix):
        from flax import nnx  # The other cases need no Flax.

        layer = nnx.eval_shape(lambda: jbs.nn.MoE(64, 8, num_experts=100, top_k=8, rngs=nnx.Rngs(0)))
        layer.router.set_value(matrix)
        chosen, weights, _ = layer.route(x)
        return chosen.astype(jnp.float32), weights

    def reference(x, matrix):
        logits = x @ matrix
        chosen = jnp.argsort(-logits, stable=True)[:, :8]
        return chosen.astype(x.dtype), jax.nn.softmax(jnp.take_along_axis(logits, chosen, -1))

    def quarters(*shape):
        return lambda rng: np.float32(rng.integers(-2, 3, shape) / 4)

    return Case(ours, reference, [quarters(4099, 64), quarters(64, 100)], "router_top_k")


WEIGHT, CHANGING = Matrix((4096, 4096), 128, 0.25), Matrix((4096, 4096), 128, 0.25, dynamic=True)
TALL = Matrix((8192, 8192), 128, 0.3)
A, B, C = (Matrix((2048, 2048), 32, 0.5, seed=seed) for seed in range(3))
X, Y = Matrix((2048, 2048), 64, 0.3), Matrix((2048, 2048), 64, 0.3, dynamic=True, seed=1)
NARROW, WIDE = Matrix((64, 1024), 16, 1), Matrix((64, 2**17), 16, 1)


def unary(fn, reference, kernels, x=X, out=None, looseness=1):
    """For a function of one sparse matrix. `out` is the result's, if that is sparse."""
    if out is None:
        return Case(lambda b: fn(x.sparse(b)), lambda b: reference(x.dense(b)), [normal(*x.shape)], kernels)
    return Case(
        lambda b: fn(x.sparse(b)).blocks,
        lambda b: out.blocks(reference(x.dense(b))),
        [normal(*x.shape)],
        kernels,
        looseness=looseness,
    )


def rearranged(x):
    copies = jbs.repeat(jbs.tile(x, (2, 1)), 2, -1)
    return jbs.to_dense(jbs.merge(jbs.split(copies, 2), -2))


def scatter(x, out, axis, kernels, batch=()):
    def fn(values, index):
        layout = (
            out.layout if axis > -3 else jbs.Layout.from_mask(np.stack([out.pattern.mask] * batch[0]), out.shape[1])
        )
        return jbs.scatter(x.sparse(values), x.sparse(index), axis, layout).blocks

    def reference(values, index):
        positions = list(jnp.indices(batch + x.pattern.shape, sparse=True))
        positions[axis] = x.dense(index)
        return out.blocks(jnp.zeros(batch + out.pattern.shape).at[tuple(positions)].add(x.dense(values)))

    arguments = [normal(*batch, *x.shape), integers((batch + out.pattern.shape)[axis], *batch, *x.shape)]
    return Case(fn, reference, arguments, kernels)


def log_probs_and_entropy(logits, labels):
    log_probs = jax.nn.log_softmax(logits)
    return jnp.take_along_axis(log_probs, labels[:, None], -1)[:, 0], -(jnp.exp(log_probs) * log_probs).sum(-1)


ROWS, WIDTH, BAGS, BAG = 20_000, 128, 2048, 8
OFFSETS = np.arange(0, BAGS * BAG + 1, BAG, dtype=np.int32)
STEP = [normal(ROWS, WIDTH), normal(BAGS, WIDTH)]
GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def bag_indices(rng):
    """A tenth name one hot row."""
    return np.where(rng.random(BAGS * BAG) < 0.1, 7, rng.integers(ROWS, size=BAGS * BAG)).astype(np.int32)


def pooled(table, indices, weights=None):
    rows = table[indices] if weights is None else table[indices] * weights[:, None]
    return rows.reshape(BAGS, BAG, -1).sum(1)


def table_gradient(cotangent, indices):
    return jnp.zeros((ROWS, WIDTH)).at[indices].add(cotangent.repeat(BAG, 0))


def sparse_grad(table, cotangent, indices):
    return embedding.sparse_grad(embedding.Tables.from_arrays([table]), embedding.Request(indices, OFFSETS), cotangent)


def used_rows(table, cotangent, indices):
    rows = jnp.unique(indices, size=len(indices), fill_value=ROWS)
    return table_gradient(cotangent, indices).at[rows].get(mode="fill", fill_value=0)


def step(optimizer, table, cotangent, indices, is_fused=True):
    tables = embedding.Tables.from_arrays([table])
    if is_fused:
        tables, state = optimizer.update(tables, optimizer.init(tables), embedding.Request(indices, OFFSETS), cotangent)
    else:
        tables, state = optimizer.apply(tables, optimizer.init(tables), sparse_grad(table, cotangent, indices))
    return *tables.arrays, *(x[:, None] for x in state.sums)


def adagrad_step(table, cotangent, indices):
    table, sums = adagrad(table, 0, table_gradient(cotangent, indices), 0.5)
    return table, sums[:, None]


def sgd_step(table, cotangent, indices):
    return (table - table_gradient(cotangent, indices) / 2,)


def through_mx4(x):
    groups = x.reshape(-1, 32)
    scale = jnp.ldexp(1.0, jnp.frexp(jnp.abs(groups).max(1, keepdims=True))[1] - 3)
    codes = (jnp.abs(groups / scale)[..., None] >= (GRID[1:] + GRID[:-1]) / 2).sum(-1)
    return (jnp.sign(groups) * jnp.asarray(GRID)[codes] * scale).reshape(x.shape)


FAST = "allocate attention_nan_retry hopper_attention"
TWO_PASSES = f"{FAST} hopper_attention_dq hopper_attention_dkv"
FUSED = f"{FAST} hopper_attention_dqkv attention_round_dq"
PORTABLE = "attention attention_dq attention_dkv"
PAGED = "allocate attention_nan_retry hopper_paged_attention"
GROUPED, FAST_GROUPED = "ragged_dot ragged_dot_dw", "allocate hopper_ragged_dot hopper_ragged_dot_dw"
SUMS = "partial_sums row_sums"


def graph(dynamic):
    """Single entries, with a few rows and columns that are long enough to be cut into pieces."""
    return Matrix(
        (2048, 2048),
        1,
        np.where(np.arange(2048) % 500 == 3, 0.7, 0.002) + (np.arange(2048) % 700 == 5)[:, None],
        dynamic,
    )


GRAPH, DYNAMIC_GRAPH, CSR = graph(False), graph(True), "csr_reduce csr_sddmm"
GRAPH_ATTENTION = "csr_reduce graph_backward graph_forward"


def graph_layer(bias, h):
    scores = jbs.broadcast_add(h[..., 0], h[..., 1], GRAPH.layout).map(jnp.tanh) + GRAPH.sparse(bias)
    return jbs.softmax(scores) @ h


def dense_graph_layer(bias, h):
    return dense_softmax(jnp.tanh(h[..., :, None, 0] + h[..., None, :, 1]) + GRAPH.dense(bias), GRAPH.stored) @ h


CASES = {
    "causal attention": attention(
        (2, 1024, 18, 128), (2, 1024, 18, 128), TWO_PASSES, lambda: causal(1024), masks.causal
    ),
    "documents, grouped heads": attention(
        (2048, 36, 64),
        (2048, 18, 64),
        f"{FUSED} attention_id_runs attention_plan",
        lambda ids: causal(2048) & (ids[:, None] == ids),
        masks.segments,
        [documents],
        is_causal=True,
    ),
    "fused attention": attention((3072, 11, 128), (3072, 11, 128), FUSED, lambda: causal(3072), masks.causal),
    "fused attention on documents": attention(
        (2048, 34, 128),
        (2048, 17, 128),
        f"{FUSED} attention_id_runs attention_plan",
        lambda ids: causal(2048) & (ids[:, None] == ids),
        masks.segments,
        [documents],
        is_causal=True,
    ),
    "fused attention in a window, in any order": attention(
        (3100, 11, 96),
        (3100, 11, 96),
        FUSED,
        lambda: jnp.triu(causal(3100), -1100),
        lambda: masks.window(1100),
        reproducible=False,
    ),
    "heads of 192 and 128": attention(
        (1024, 17, 192), (1024, 17, 192), TWO_PASSES, lambda: causal(1024), masks.causal, values=128
    ),
    "heads of 256": attention((4, 600, 14, 256), (4, 600, 7, 256), TWO_PASSES, lambda: causal(600), masks.causal),
    "heads of 512": attention((1024, 5, 512), (1024, 5, 512), TWO_PASSES, lambda: causal(1024), masks.causal),
    "heads of 576 and 512, few queries": attention(
        (2, 4, 16, 576), (2, 2048, 1, 576), f"{PORTABLE} attention_merge", lambda: True, values=512
    ),
    "short sequences": attention((12, 197, 12, 64), (12, 197, 12, 64), TWO_PASSES, lambda: True),
    "portable attention": attention(
        (2, 1024, 9, 128),
        (2, 1024, 9, 128),
        PORTABLE,
        lambda: jnp.triu(causal(1024), -200),
        lambda: masks.window(200),
        backend="portable",
    ),
    # With no mask: a causal query that sees one key has a gradient of 0, which leaves only TF32's rounding to judge.
    "TF32 attention": attention(
        (2048, 18, 128), (2048, 18, 128), PORTABLE, lambda: True, dtype="float32", precision="default"
    ),
    "decoding": Case(
        lambda q, k, v, length: jbs.attention(q, k, v, masks.lengths(kv=length + 1000)),
        lambda q, k, v, length: dense_attention(q, k, v, jnp.arange(4096) < length[:, None, None, None] + 1000)[0],
        [half(4, 1, 16, 128), half(4, 4096, 4, 128), half(4, 4096, 4, 128), integers(3000, 4)],
        "attention attention_merge attention_plan",
        has_gradient=False,
        looseness=2,
    ),
    "paged decoding": paged("paged_decode", None),
    "paged prefill and decoding": paged(f"paged_decode {PAGED}", [1, 300, 4, 0]),
    "portable paged prefill, in float8": paged(
        "paged_decode paged_prefill", [1, 300, 4, 0], cached="float8_e4m3fn", backend="portable"
    ),
    "paged MLA": paged(PAGED, [1, 9, 1, 2], (16, 1), 576, 512),
    # The next two are large enough to take two chunks.
    "selected blocks": selected(
        (4100, 32, 128),
        (1000, 2, 128),
        9,
        "selected_by_block selected_merge selected_statistics selected_by_block_backward selected_sum_dq "
        "selected_carries",
        block=64,
    ),
    "selected keys of a latent": selected(
        (1000, 16, 576),
        (1500, 1, 576),
        250,
        "selected_keys hopper_selected_latent selected_statistics selected_dscores selected_dq selected_dkv "
        "selected_segment_sum selected_carries",
        value_size=512,
    ),
    "decoding with top_keys": attention_to_top_keys(),
    "attention with learned terms": Case(
        lambda q, k, v, bias, slopes: jbs.attention(q, k, v, bias=bias, alibi_slopes=slopes / 512),
        lambda q, k, v, bias, slopes: dense_attention(q, k, v, bias=bias, alibi_slopes=slopes / 512)[0],
        [*[normal(512, 4, 32)] * 3, normal(4, 512, 512), normal(4)],
        f"{PORTABLE} attention_merge attention_dbias attention_dparams",
        looseness=4,
    ),
    "score and mask functions": programmable(
        learned_scores,
        [half(34, 16), half(34, 1024)],
        "attention_dparams",
        lambda *_: abs(jnp.arange(1024)[:, None] % 32 - jnp.arange(1024) % 32) <= 6,
        mask=lambda *_: masks.from_mod(lambda b, h, i, j: abs(i % 32 - j % 32) <= 6),
    ),
    "positions, ranges, a bias and dropout": programmable(
        lambda at, bias: {"kv_positions": at, "bias": bias, "kept": kept_by_dropout()},
        [lambda rng: np.roll(np.arange(1024, dtype=np.int32), rng.integers(1024)), half(1024, 1024)],
        "attention_dbias",
        lambda at, _: abs(at - jnp.arange(1024)[:, None]) < 200,
        size=128,
        mask=lambda *_: masks.ranges(np.arange(1024) - 199, np.arange(1024) + 200),
        dropout_rate=lambda *_: 0.25,
        dropout_key=lambda *_: jax.random.key(0),
        broadcast_dropout=lambda *_: True,
    ),
    "dense @ sparse": product(4096 + 512, Matrix((4096, 4096), 128, 0.6), "allocate hopper_spmm sddmm"),
    "sparse @ dense": Case(
        lambda b, x: TALL.sparse(b) @ x,
        lambda b, x: TALL.dense(b) @ x,
        [half(*TALL.shape), half(8192, 2560)],
        "allocate hopper_spmm hopper_sddmm",
    ),
    "dynamic weight and bias": Case(
        lambda x, b, bias: linear(x, CHANGING.sparse(b), bias, None),
        lambda x, b, bias: x @ CHANGING.dense(b) + bias,
        [half(4608, 4096), half(*CHANGING.shape), half(4096)],
        "allocate hopper_spmm sddmm",
        looseness=2,
    ),
    "portable product": product(1024, X, "spmm sddmm", "portable"),
    "multi-tile product": product(8192, WEIGHT, "spmm_multi_tile sddmm", "portable"),
    "TF32 product": Case(
        lambda x, b: jbs.matmul(x, X.sparse(b), precision="default"),
        lambda x, b: x @ X.dense(b),
        [normal(1024, 2048), normal(*X.shape)],
        "spmm sddmm",
        looseness=50,
    ),
    "sparse @ sparse": Case(
        lambda a, b: jbs.matmul(A.sparse(a), B.sparse(b), out_layout=C.layout).blocks,
        lambda a, b: C.blocks(A.dense(a) @ B.dense(b)),
        [half(*A.shape), half(*B.shape)],
        "spgemm",
    ),
    "ragged_dot": ragged(9216, 1024, "allocate hopper_ragged_dot hopper_ragged_dot_dw"),
    "portable ragged_dot": ragged(4096, 512, "ragged_dot ragged_dot_dw", "portable"),
    "moe": experts(2112, 9, 1024, FAST_GROUPED),
    "portable moe": experts(512, 9, 256, GROUPED, "portable"),
    "a router": router(),
    "linear_cross_entropy": output_layer(4224, 2048, 4352, FAST_GROUPED, is_loss=True),
    "portable linear_cross_entropy": output_layer(1024, 256, 2048, GROUPED, "portable", is_loss=True),
    "linear_log_probs": output_layer(4224, 2048, 4352, FAST_GROUPED),
    "portable linear_log_probs": output_layer(1024, 256, 2048, GROUPED, "portable"),
    "softmax": unary(jbs.softmax, lambda x: dense_softmax(x, X.stored), "softmax softmax_gradient", out=X, looseness=2),
    "to_dense": unary(jbs.to_dense, lambda x: x, "to_dense to_blocks", Y),
    "to_sparse": Case(
        lambda x: jbs.to_sparse(x, X.layout).blocks, X.blocks, [normal(2048, 2048)], "to_dense to_blocks"
    ),
    "transpose": unary(lambda x: jbs.to_dense(x.mT), lambda x: x.T, "to_dense to_blocks"),
    "relayout": unary(lambda x: jbs.relayout(x, A.layout), lambda x: x, "rearrange", out=A),
    "tile, repeat, split and merge": unary(
        rearranged,
        lambda x: jnp.vstack(jnp.hsplit(jnp.tile(x, (2, 1)).repeat(2, -1), 2)),
        "rearrange to_dense to_blocks",
        NARROW,
    ),
    "row_sum and row_max": unary(
        lambda x: (jbs.row_sum(x), jbs.row_max(x)),
        lambda x: (x.sum(-1), jnp.where(X.stored, x, -jnp.inf).max(-1)),
        "row_reduce",
    ),
    "map_rows": unary(
        lambda x: jbs.map_rows(x, jax.nn.standardize), jax.nn.standardize, "to_dense to_blocks", out=X, looseness=2
    ),
    "sums with dense values": Case(
        lambda b, dense, v: jbs.row_add(jbs.add_stored(X.sparse(b), dense), v).blocks,
        lambda b, dense, v: X.blocks(X.dense(b) + dense + v[:, None]),
        [normal(*X.shape), normal(2048, 2048), normal(2048)],
        "broadcast_add row_reduce to_dense",
    ),
    "broadcast_sub": Case(
        lambda u, v: jbs.broadcast_sub(u, v, Y.layout).blocks,
        lambda u, v: Y.blocks(u[:, None] - v),
        [normal(2048), normal(2048)],
        "broadcast_add row_reduce",
    ),
    "elementwise and block_norms": Case(
        lambda a, b: jbs.block_norms(jbs.exp(X.sparse(a)) * X.sparse(a) + Y.sparse(b)),
        lambda a, b: jnp.sqrt(
            jnp.square(X.dense(jnp.exp(a) * a) + Y.dense(b)).reshape(32, 64, 32, 64).sum((1, 3)) + 1e-99
        ),
        [normal(*X.shape), normal(*Y.shape)],
        "",
    ),
    "graph layer": Case(graph_layer, dense_graph_layer, [normal(*GRAPH.shape), normal(2, 2048, 32)], CSR, looseness=4),
    "graph @ features": Case(
        lambda a, x: DYNAMIC_GRAPH.sparse(a) @ x,
        lambda a, x: DYNAMIC_GRAPH.dense(a) @ x,
        [normal(*DYNAMIC_GRAPH.shape), normal(2048, 128)],
        "csr_reduce",
    ),
    "graph attention": Case(
        lambda *qkv: jax.lax.collapse(jbs.attention(*qkv, GRAPH.layout), -2),
        lambda *qkv: jax.lax.collapse(dense_attention(*qkv, GRAPH.stored)[0], -2),
        [normal(2048, 2, 32)] * 3,
        GRAPH_ATTENTION,
        looseness=4,
    ),
    "GAT": Case(
        lambda *qkv: jax.lax.collapse(jbs.attention(*qkv, DYNAMIC_GRAPH.layout, softcap=2.0), -2),
        lambda *qkv: jax.lax.collapse(dense_attention(*qkv, DYNAMIC_GRAPH.stored, softcap=2.0)[0], -2),
        [normal(2048, 4, 2), normal(2048, 4, 2), normal(2048, 4, 8)],
        GRAPH_ATTENTION,
        looseness=4,
    ),
    "graph @ vector": Case(
        lambda a, u: DYNAMIC_GRAPH.sparse(a) @ u,
        lambda a, u: DYNAMIC_GRAPH.dense(a) @ u,
        [normal(*DYNAMIC_GRAPH.shape), normal(2048)],
        CSR,
    ),
    "graph @ graph": Case(
        lambda a, b: jbs.matmul(GRAPH.sparse(a), DYNAMIC_GRAPH.sparse(b), out_layout=GRAPH.layout).blocks.ravel(),
        lambda a, b: GRAPH.blocks(GRAPH.dense(a) @ DYNAMIC_GRAPH.dense(b)).ravel(),
        [normal(*GRAPH.shape), normal(*DYNAMIC_GRAPH.shape)],
        "csr_reduce",
    ),
    "from_coordinates": Case(
        lambda values, rows, columns: jbs.to_dense(
            jbs.from_coordinates(values, rows, columns, shape=(64, 64), capacity=4096)
        ),
        lambda values, rows, columns: jnp.zeros((64, 64)).at[rows, columns].add(values),
        [normal(20_000), integers(64, 20_000), integers(64, 20_000)],
        "csr_reduce",
    ),
    "gather": Case(
        lambda b, index: jbs.gather(Y.sparse(b), X.sparse(index), -1).blocks,
        lambda b, index: X.blocks(jnp.take_along_axis(Y.dense(b), X.dense(index), -1)),
        [normal(*Y.shape), integers(2048, *X.shape)],
        "gather scatter_window",
    ),
    "scatter": scatter(X, A, -1, "gather scatter_window"),
    "scatter into long rows": scatter(NARROW, WIDE, -1, "gather scatter_window"),
    "scatter across a batch": scatter(X, X, -3, "gather scatter_batch", (2,)),
    "logits": Case(
        functools.partial(jbs.log_probs_and_entropy, dtype=jnp.float32),
        log_probs_and_entropy,
        [half(256, 16_384), integers(16_384, 256)],
        "logit_moments logit_gradient",
    ),
    "embedding_bag": Case(
        lambda table, weights, indices: jbs.embedding_bag(table, indices, OFFSETS, weights=weights),
        lambda table, weights, indices: pooled(table, indices, weights),
        [normal(ROWS, WIDTH), normal(BAGS * BAG), bag_indices],
        f"lookup lookup_pieces weight_gradient {SUMS}",
    ),
    "sparse_grad": Case(lambda *x: sparse_grad(*x).values, used_rows, [*STEP, bag_indices], SUMS, has_gradient=False),
    "Adagrad's update": Case(
        functools.partial(step, embedding.rowwise_adagrad(0.5)),
        adagrad_step,
        [*STEP, bag_indices],
        SUMS,
        has_gradient=False,
    ),
    "SGD's apply, in 16 bits": Case(
        functools.partial(step, embedding.sgd(0.5), is_fused=False),
        sgd_step,
        [half(ROWS, WIDTH), STEP[1], bag_indices],
        SUMS,
        has_gradient=False,
    ),
    "MX4": Case(
        lambda x: mx4.dequantize(mx4.quantize(x, rounding="floor")),
        through_mx4,
        [normal(ROWS, WIDTH)],
        "quantize dequantize",
        has_gradient=False,
    ),
    "bags from MX4": Case(
        lambda x, indices: jbs.embedding_bag(mx4.quantize(x, rounding="floor"), indices, OFFSETS),
        lambda x, indices: pooled(through_mx4(x), indices),
        [normal(ROWS, WIDTH), bag_indices],
        "quantize lookup lookup_pieces",
        has_gradient=False,
    ),
}
