"""Attention with its batch and heads sharded, and with its sequence sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_rounded
from tests.attention.reference import dense_attention
from tests.support.meshes import MOVES, check_sharded, mesh_of, put
from tests.support.reference import Input, Pattern
from tests.support.sharding import integers, normal

P, LENGTH = jax.P, 24
HEADS, BY_HEAD, BY_BATCH = P("data", None, "model"), P("data", "model"), P("data")
PER_HEAD = Pattern.random(np.random.default_rng(0), (4, LENGTH, LENGTH)).layout
IDS = np.sort(integers(3, 4, LENGTH))


def tokens(heads=4, key_heads=2, batch=4):
    return [normal(batch, LENGTH, count, 8) for count in (heads, key_heads, key_heads)]


def score_mod_of(table, gates):
    return lambda x, b, h, i, j: (
        x + table[h, jnp.clip(i - j, 0, 7)] + table[h, i * j % 8] - gates[b, h, j] + (b * h).astype(x.dtype) * x / 9
    )


# Each function of the other arrays gives attention's options. Those arrays follow, with their sharding.
OPTIONS = {
    "causal": (lambda: {"is_causal": True, "return_lse": True},),
    "documents": (lambda ids: {"mask": masks.segments(ids) & masks.window(9)}, (IDS, BY_BATCH)),
    "lengths and offsets": (
        lambda n, at: {"mask": masks.lengths(kv=n) & masks.causal() | masks.prefix(2), "q_offset": at},
        (integers(LENGTH, 4), BY_BATCH),
        (integers(5, 4), BY_BATCH),
    ),
    "a static layout for each head": (lambda: {"mask": PER_HEAD},),
    "top k blocks": (
        lambda x: {"mask": jbs.layouts.top_k(x, 1, 16, shape=(LENGTH, LENGTH))},
        (normal(4, 4, 2, 2), BY_HEAD),
    ),
    "an array": (lambda seen: {"mask": seen}, (normal(4, 4, LENGTH, LENGTH) > 0, BY_HEAD)),
    "a function": (lambda ids: {"mask": masks.from_fn(lambda i, j, x: x[:, i] <= x[:, j], ids)}, (IDS, BY_BATCH)),
    "a function with a capacity": (
        lambda n: {"mask": masks.from_fn(lambda i, j, n: (i - j)[None] % n[:, None, None] == 0, n, capacity=4)},
        (integers(3, 4) + 2, BY_BATCH),
    ),
    "a mask's layout": (
        lambda ids: {"mask": masks.segments(ids).to_layout((LENGTH, LENGTH), 16, capacity=4)},
        (IDS, BY_BATCH),
    ),
    "a mask's array": (lambda ids: {"mask": masks.segments(ids).to_dense((LENGTH, LENGTH))}, (IDS, BY_BATCH)),
    "terms of the score": (
        lambda bias, slopes, sinks, scale: {"bias": bias, "alibi_slopes": slopes, "sinks": sinks, "scale": scale},
        (normal(4, LENGTH, LENGTH), P("model")),
        (normal(4) / 8, P("model")),
        (normal(4), P("model")),
        (np.float32(0.3), P()),
    ),
    "relative": (
        lambda table, at: {"relative": jbs.Relative(table, at, at, -1, 1)},
        (normal(4, 3, 8), P("model")),
        (IDS, BY_BATCH),
    ),
    "a score function": (
        lambda table, gates: {"score_mod": score_mod_of(table, gates)},
        (normal(4, 8), P("model")),
        (normal(4, 4, LENGTH), BY_HEAD),
    ),
    "a mask function": (
        lambda n: {"mask": masks.from_mod(lambda b, h, i, j: (i - j + b) % (n[b, i] + h + 2) == 0)},
        (IDS, BY_BATCH),
    ),
    "ranges and positions": (
        lambda start, at: {
            "mask": masks.causal() & ~masks.ranges(start, start + 2),
            "q_positions": at,
            "kv_positions": at,
        },
        (IDS, BY_BATCH),
        (integers(9, 4, LENGTH) - 1, BY_BATCH),
    ),
    "dropout": (lambda: {"dropout_rate": 0.3, "dropout_key": jax.random.key(0)},),
}


@pytest.mark.quick(name="documents", kind="auto")
@pytest.mark.interpret(name="terms of the score", kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", OPTIONS)
def test_batch_and_heads_stay_sharded(name, kind):
    options, *others = OPTIONS[name]
    args, specs = tokens() + [x for x, _ in others], [HEADS] * 3 + [spec for _, spec in others]
    check_sharded(mesh_of(kind), lambda q, k, v, *rest: jbs.attention(q, k, v, **options(*rest)), args, specs, HEADS)


@pytest.mark.thorough
def test_a_mesh_with_both_kinds_of_axis():
    check_sharded(mesh_of("mixed"), jbs.attention, tokens(), [HEADS] * 3, HEADS)


@pytest.mark.slow
def test_batch_and_heads_under_shard_map():
    def attend(q, k, v, ids):
        return jbs.attention(q, k, v, masks.segments(ids))

    specs = (HEADS, HEADS, HEADS, BY_BATCH)
    mapped = jax.shard_map(attend, in_specs=specs, out_specs=HEADS)
    check_sharded(mesh_of("explicit"), mapped, [*tokens(), IDS], specs, HEADS, whole=attend)


@pytest.mark.slow
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all axes", "one axis"])
def test_concrete_numbers_under_shard_map(manual):
    if jbs.current_backend() == "interpret" and len(manual) == 1:
        pytest.skip("the interpreter's callbacks need a shard_map over all the axes")
    table = np.linspace(0, 1, LENGTH, dtype=np.float32)

    def attend(q, k, v):
        mask = masks.prefix(4) | masks.segments(IDS[0]) | masks.from_mod(lambda b, h, i, j: i % 3 > j % 2)
        return jbs.attention(q, k, v, mask, score_mod=lambda x, b, h, i, j: x + jnp.cumsum(table)[j])

    mapped = jax.shard_map(attend, in_specs=(BY_BATCH,) * 3, out_specs=BY_BATCH, axis_names=manual)
    check_sharded(mesh_of("explicit"), mapped, tokens(), (BY_BATCH,) * 3, BY_BATCH, whole=attend)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_functions_of_values_that_vary_under_shard_map():
    def attend(q, k, v, slopes, head):
        mask = masks.from_mod(lambda b, h, i, j: i + 2 * head(h) >= j)
        return jbs.attention(
            q, k, v, mask, score_mod=lambda x, b, h, i, j: x * jax.nn.softplus((2 * slopes)[h] + x) - head(h) * j / 9
        )

    specs = (HEADS, HEADS, HEADS, P("model"))
    mapped = jax.shard_map(
        lambda q, *x: attend(q, *x, lambda h: jax.lax.axis_index("model") * q.shape[-2] + h),
        in_specs=specs,
        out_specs=HEADS,
    )
    check_sharded(
        mesh_of("explicit"), mapped, [*tokens(), normal(4)], specs, HEADS, whole=lambda *x: attend(*x, lambda h: h)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_table_that_is_sharded_along_its_entries_is_gathered(kind):
    def attend(q, k, v, table):
        return jbs.attention(q, k, v, score_mod=lambda x, b, h, i, j: x + table[i * j % 8])

    check_sharded(mesh_of(kind), attend, [*tokens(), normal(8)], [HEADS] * 3 + [P("model")], HEADS, allowed=MOVES)


@pytest.mark.thorough
@pytest.mark.quick(heads=(4, 1), kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("heads", "specs"),
    [((4, 1), (P(None, None, "data"), P())), ((8, 2), (P(None, None, ("model", "data")), P(None, None, "model")))],
    ids=["one key head", "an axis for the groups"],
)
def test_more_devices_than_key_heads(kind, heads, specs):
    def attend(q, k, v, sinks):
        return jbs.attention(q, k, v, sinks=sinks, return_lse=True)

    args = [*tokens(*heads, batch=1), normal(heads[0])]
    check_sharded(mesh_of(kind), attend, args, [specs[0], specs[1], specs[1], P(specs[0][2])], specs[0])


def test_an_auto_axis_is_shared_between_key_heads_and_their_groups():
    spec = P(None, None, "data")
    check_sharded(mesh_of("auto"), jbs.attention, tokens(batch=1), [spec, P(), P()], spec, allowed={"all-gather"})


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(None, "data"), P(None, None, None, "data")], ids=["tokens", "head size"])
def test_other_axes_are_gathered_or_refused(spec):
    check_sharded(mesh_of("auto"), jbs.attention, tokens(batch=1), [spec] * 3, allowed=MOVES)
    if (mesh := mesh_of("explicit")).size > 1:
        with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"q, .* cannot be sharded over 'data'"):
            jbs.attention(*put(mesh, tokens(), [spec] * 3))


@pytest.mark.once
@pytest.mark.skipif(jax.device_count() < 8, reason="one device divides nothing")
def test_an_explicit_axis_that_splits_a_key_head_is_refused():
    mesh = mesh_of("explicit")
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="repeat the heads of k and v"):
        jbs.attention(*put(mesh, tokens(), [P(None, None, "data"), P(), P()]))


@pytest.mark.thorough
@pytest.mark.quick(kind="explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_sequence_sharded_with_gathered_keys(rng, kind):
    mesh, ids, along = mesh_of(kind), np.sort(integers(3, 2, 64)), P("model", "data")

    @jax.shard_map(mesh=mesh, in_specs=along, out_specs=along)
    def attend(q, k, v, ids):
        k, v, kv_ids = jax.lax.all_gather((k, v, ids), "data", axis=1, tiled=True)
        mask = masks.window(40) & masks.segments(ids, kv_ids)
        return jbs.attention(q, k, v, mask, q_offset=jax.lax.axis_index("data") * q.shape[1])

    def from_one_device(*qkv):
        result = attend(*put(mesh, (*qkv, jnp.asarray(ids)), [along] * 4))
        return jax.device_put(result, jax.NamedSharding(mesh, P()))

    distance = np.arange(64)[:, None] - np.arange(64)
    visible = (distance >= 0) & (distance <= 40) & (ids[:, None, :, None] == ids[:, None, None, :])
    qkv = [Input.random(rng, (2, 64, heads, 8)) for heads in (2, 1, 1)]
    check_rounded(from_one_device, lambda *qkv: dense_attention(*qkv, visible)[0], *qkv)
