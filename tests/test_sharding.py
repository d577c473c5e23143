"""Every operation keeps its batch and head axes sharded: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from meshes import MOVES, assert_same, check_sharded, collectives, mesh_of, put
from reference import Pattern

import jbs
from jbs import embedding, layouts, masks, mx4

P, RNG = jax.P, np.random.default_rng(0)
BATCH, SHAPE = (4, 2), (24, 32)
BOTH = P("data", "model")


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def integers(high, *shape):
    return RNG.integers(high, size=shape, dtype=np.int32)


def sparse(shape=SHAPE, batch=BATCH):
    """With a pattern of its own in each matrix."""
    return Pattern.random(RNG, (*batch, *shape), dynamic=True).sparse(normal(*batch, *shape))


BAND, FULL = layouts.banded(SHAPE, 16, 1, 0), jbs.Layout.full(SHAPE, 16)
X, Y, DENSE, WEIGHT = sparse(), sparse(), normal(*BATCH, *SHAPE), sparse((32, 32), ())
STATIC = jbs.BlockSparse(normal(*BATCH, 3, 16, 16), BAND)
INDEX = jbs.BlockSparse(integers(24, *X.blocks.shape), X.layout)
ROWS, COLUMNS, SCORES = normal(*BATCH, 24), normal(*BATCH, 32), normal(*BATCH, 2, 2)
OFFSETS = np.sort(integers(7, *BATCH, 4))
REQUEST, TABLE = embedding.Request(integers(9, *BATCH, 6), OFFSETS, normal(*BATCH, 6)), normal(9, 4)
TABLES = embedding.Tables.from_arrays([TABLE])
MANY = jax.tree.map(lambda _: normal(*BATCH, 9, 4), TABLES)


def step(tables, request, cotangent):
    optimizer = embedding.rowwise_adagrad(0.1, 1.0)
    return optimizer.update(tables, optimizer.init(tables), request, cotangent)


def sparse_step(tables, request, cotangent):
    gradient, optimizer = embedding.sparse_grad(tables, request, cotangent), embedding.sgd(0.1)
    return optimizer.apply(tables, optimizer.init(tables), gradient + gradient / 2), gradient.to_arrays()


# Each function, its arguments that have the batch axes, and then in a list those that all devices share.
CASES = {
    "dense @ shared": (jbs.matmul, DENSE, [WEIGHT]),
    "sparse @ dense": (lambda x, y: jbs.matmul(x, y, transpose_b=True), X, DENSE),
    "sparse @ vector": (jbs.matmul, X, [normal(32)]),
    "sampled": (lambda a, b, at: jbs.matmul(a, b, out_layout=at), DENSE, normal(*BATCH, 32, 32), X.layout),
    "sparse @ sparse": (lambda x, y: x @ y.mT, X, Y),
    "ragged_dot": (jbs.ragged_dot, DENSE, [normal(3, 32, 8)], integers(9, *BATCH, 3)),
    "to_sparse": (jbs.to_sparse, DENSE, X.layout),
    "to_sparse of a shared matrix": (jbs.to_sparse, [DENSE[0, 0]], X.layout),
    "to_sparse on a shared layout": (jbs.to_sparse, DENSE, [BAND.with_capacity(4)]),
    "to_dense": (jbs.to_dense, X, [normal()]),
    "from_dense": (lambda x: jbs.from_dense(x, 16, capacity=4), DENSE),
    "softmax": (lambda x: jbs.softmax(x, where=masks.causal()), STATIC),
    "masked softmax": (lambda x, seen: jbs.softmax(x, where=masks.window(9) & seen), X, DENSE > 0),
    "exp": (jbs.exp, X),
    "scaled": (lambda x, dense: -x * dense / 2, X, DENSE),
    "union": (lambda x, y: x - y, X, Y),
    "intersection": (lambda x, y: x * y, X, STATIC),
    "row_sum": (jbs.row_sum, X),
    "row_max": (jbs.row_max, X),
    "row_add": (lambda x, u, v: jbs.row_sub(jbs.row_add(x, u), v), X, ROWS, [normal(24)]),
    "add_stored": (jbs.add_stored, X, [DENSE[0, 0]]),
    "broadcast_add": (jbs.broadcast_add, ROWS, COLUMNS, X.layout),
    "map_rows": (lambda x, gain: jbs.map_rows(x, lambda rows: gain * jax.nn.standardize(rows)), X, [normal()]),
    "map_rows, few blocks": (
        lambda x, at: jbs.map_rows(jbs.to_sparse(x, layouts.top_k(at, 1, 16, shape=SHAPE, per_row=False)), jnp.sin),
        DENSE,
        SCORES,
    ),
    "block_norms": (
        lambda x, dense: (jbs.block_norms(x), jbs.block_norms(x, 32), jbs.block_norms(dense, 16)),
        X,
        DENSE,
    ),
    "gather": (lambda x, index: jbs.gather(x, index, -2), Y, INDEX),
    "gather from a shared matrix": (lambda x, index: jbs.gather(x, index, -1), [sparse(batch=())], INDEX),
    "scatter": (lambda x, index: jbs.scatter(x, index, -1, FULL), X, INDEX),
    "scatter to targets": (
        lambda x, index: jbs.scatter(x, index, -2, layouts.from_targets(index, -2, SHAPE, capacity=4), reduce="set"),
        X,
        INDEX,
    ),
    "tile": (lambda x: jbs.tile(x, (2, 1)), X),
    "repeat": (lambda x: jbs.repeat(x, 2, -1), X),
    "repeat the heads": (lambda x: jbs.repeat(x, 2, 1), X),
    "split and merge": (lambda x: jbs.merge(jbs.split(x, 2), -2), X),
    "relayout": (jbs.relayout, X, Y.layout),
    "relayout of a shared matrix": (jbs.relayout, [sparse(batch=())], Y.layout),
    "from_mask": (lambda x: jbs.Layout.from_mask(x > 0, 16, capacity=4), SCORES),
    "from_indices": (lambda x: jbs.Layout.from_indices(x, 16, shape=SHAPE), integers(2, *BATCH, 2, 2)),
    "top_k": (lambda x: layouts.top_k(x, 1, 16), SCORES),
    "of a layout": (lambda at: (at.to_mask(), at.density, at.with_block(32), at.with_capacity(9)), X.layout),
    "entropy": (lambda x, t: jbs.entropy_from_logits(x, temperature=t), COLUMNS, [np.float32(0.7)]),
    "log-probabilities": (jbs.log_probs_and_entropy, COLUMNS, integers(32, *BATCH, 3)),
    "embedding_bag": (lambda t, r: embedding.lookup(t, r, mode="mean"), [TABLES], REQUEST),
    "step": (step, MANY, REQUEST, normal(*BATCH, 3, 4)),
    "sparse step": (sparse_step, MANY, REQUEST, normal(*BATCH, 3, 4)),
    "mx4": (lambda x: mx4.dequantize(mx4.quantize(x)), DENSE),
}


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    (fn, *given), mesh = CASES[name], mesh_of(kind)
    args = [x[0] if isinstance(x, list) else x for x in given]
    specs = tuple(P() if isinstance(x, list) else BOTH for x in given)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=BOTH)
    check_sharded(mesh, mapped if kind == "shard_map" else fn, args, specs, BOTH, whole=fn)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "name", ["dense @ shared", "ragged_dot", "union", "map_rows", "entropy", "embedding_bag", "step", "top_k"]
)
def test_vmap_over_sharded_axes(name, kind):
    fn, *given = CASES[name]
    axes = tuple(None if isinstance(x, list) else 0 for x in given)
    args = [x[0] if isinstance(x, list) else x for x in given]
    specs = [P() if axis is None else BOTH for axis in axes]
    check_sharded(mesh_of(kind), jax.vmap(jax.vmap(fn, axes), axes), args, specs, BOTH)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
class TestPlainJit:
    def test_gradients_for_each_example(self, kind):
        gradient = jax.vmap(jax.grad(lambda w, x: jnp.sin(x @ jbs.BlockSparse(w, BAND.T)).sum()), (None, 0))
        check_sharded(mesh_of(kind), gradient, [normal(3, 16, 16), DENSE], [P(), P("data")], P("data"))

    def test_rows_of_a_dense_operand(self, kind):
        both = ("data", "model")
        check_sharded(mesh_of(kind), jbs.matmul, [normal(64, 32), WEIGHT], [P(both), P()], P(both))
        check_sharded(mesh_of(kind), jbs.matmul, [DENSE, WEIGHT], [P("data", None, "model"), P()])

    def test_the_inner_axis_of_a_sampled_product(self, kind):
        args, specs = [normal(24, 8), normal(8, 32)], [P(None, "data"), P("data")]
        check_sharded(mesh_of(kind), lambda a, b: jbs.matmul(a, b, out_layout=BAND), args, specs, P())

    def test_the_hidden_axis_of_experts(self, kind):
        def experts(x, up, down):
            return jbs.ragged_dot(jnp.tanh(jbs.ragged_dot(x, up, [9, 0, 12])), down, [9, 0, 12])

        args, specs = (
            [DENSE, normal(3, 32, 8) / 4, normal(3, 8, 32)],
            [P("data"), P(None, None, "model"), P(None, "model")],
        )
        check_sharded(mesh_of(kind), experts, args, specs, P("data"))

    def test_a_static_layout_that_differs_along_sharded_axes(self, kind):
        layout = Pattern.random(np.random.default_rng(1), (*BATCH, *SHAPE)).layout
        check_sharded(mesh_of(kind), lambda x: jbs.softmax(jbs.to_sparse(x, layout)).mT @ x, [DENSE], [BOTH], BOTH)

    def test_a_gather_across_a_batch_axis_that_is_whole(self, kind):
        index = jbs.BlockSparse(integers(2, *X.blocks.shape), X.layout)

        def there_and_back(x, index):
            targets = layouts.from_targets(index, 1, x.shape, capacity=4)
            return jbs.scatter(jbs.gather(x, index, 1), index, 1, targets)

        check_sharded(mesh_of(kind), there_and_back, [Y, index], [P("data")] * 2, P("data"))

    def test_empty_arrays(self, kind):
        nothing = jbs.Layout.from_mask(np.zeros((2, 2)), 16, shape=SHAPE)
        check_sharded(
            mesh_of(kind), lambda x: jbs.softmax(jbs.to_sparse(x, nothing)) @ x.mT, [DENSE], [BOTH], allowed=MOVES
        )
        check_sharded(mesh_of(kind), jbs.matmul, [DENSE[..., :0, :], WEIGHT], [BOTH, P()], allowed=MOVES)

    def test_under_scan_and_checkpoint(self, kind):
        def layers(x, w):
            return jax.lax.scan(jax.checkpoint(lambda x, _: (jnp.tanh(x @ w / 4), None)), x, length=2)[0]

        check_sharded(mesh_of(kind), layers, [DENSE, WEIGHT], [BOTH, P()], BOTH)

    @pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
    def test_with_no_mesh_set(self, kind, transform):
        def chain(x, w):
            return jbs.row_max(jbs.softmax(jbs.to_sparse(x @ w, BAND)))

        x, w = put(mesh_of(kind), [DENSE, WEIGHT], [BOTH, P()])
        result = transform(chain)(x, w)
        assert_same(result, chain(DENSE, WEIGHT))
        assert result.sharding.is_equivalent_to(x.sharding, 3)

    def test_a_mesh_of_one(self, kind):
        """Its axes divide nothing, so they may lie anywhere."""
        check_sharded(mesh_of(kind, 1, 1), jbs.matmul, [DENSE, WEIGHT], [P("data", None, None, "model"), P()])


@pytest.mark.once
def test_six_devices():
    check_sharded(mesh_of("auto", 3, 2), jbs.matmul, [normal(2, 3, 5, 32), WEIGHT], [P("model", "data"), P()])


def test_a_mesh_with_both_kinds_of_axis():
    check_sharded(mesh_of("mixed"), jbs.matmul, [DENSE, WEIGHT], [BOTH, P()], BOTH)


# JAX cannot call the interpreter from a `shard_map` that leaves Auto axes out.
@pytest.mark.parametrize("kind", [pytest.param("auto", marks=pytest.mark.once), "explicit"])
def test_shard_map_over_some_of_the_axes(kind):
    mapped = jax.shard_map(jbs.matmul, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    check_sharded(mesh_of(kind), mapped, [DENSE, WEIGHT], [BOTH, P()], whole=jbs.matmul)


@pytest.mark.parametrize(
    "names", [pytest.param({"data"}, marks=pytest.mark.once), {"data", "model"}], ids=["one axis", "both"]
)
def test_a_layout_made_under_shard_map_is_known_to_vary(names):
    """Otherwise the gradient of what the devices share would be summed in the wrong place."""

    def picked(scores, dense):
        layout = layouts.top_k(scores, 1, 16, shape=SHAPE)
        assert len({jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((scores, layout, layout.T))}) == 1
        return jbs.to_sparse(dense, layout)

    mapped = jax.shard_map(picked, in_specs=(P("data"), P()), out_specs=P("data"), axis_names=names)
    check_sharded(mesh_of("auto"), mapped, [SCORES, DENSE[0, 0]], [P("data"), P()], whole=picked)


def request_step(tables, request, cotangent):
    return step(tables, request, cotangent)[0]


UNSERVED = {
    "the inner axis of a sparse product": (jbs.matmul, [DENSE, WEIGHT], [P(None, None, None, "data"), P()]),
    "the blocks": (lambda x: jbs.softmax(jbs.BlockSparse(x, FULL)), [normal(4, 16, 16)], [P("data")]),
    "the rows of a conversion": (lambda x: jbs.to_sparse(x, BAND), [DENSE], [P(None, None, "data")]),
    "the rows of norms": (lambda x: jbs.block_norms(x, 16), [DENSE], [P(None, None, "data")]),
    "the vocabulary": (jbs.entropy_from_logits, [COLUMNS], [P(None, None, "data")]),
    "the experts": (lambda x, w: jbs.ragged_dot(x, w, [3, 9, 0, 12]), [DENSE, normal(4, 32, 8)], [P(), P("data")]),
    "a table": (lambda x, r: jbs.embedding_bag(x, r.indices, r.offsets), [normal(8, 4), REQUEST], [P("data"), P()]),
    "the axis of a gather": (lambda x, index: jbs.gather(x, index, 0), [Y, INDEX], [BOTH, BOTH]),
    "the parts of a merge": (jbs.merge, [X], [BOTH]),
    "requests of a shared step": (request_step, [TABLES, REQUEST, normal(*BATCH, 3, 4)], [P(), BOTH, BOTH]),
    "the bags of a step": (
        request_step,
        [TABLES, embedding.Request(integers(9, 6), np.array([0, 2, 2, 5, 6])), normal(4, 4)],
        [P(), P(), P("data")],
    ),
    "operands that disagree": (jbs.matmul, [X, DENSE.mT], [P("data"), P("model")]),
}


@pytest.mark.parametrize("name", UNSERVED)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_sharded(mesh_of("auto"), *UNSERVED[name], allowed=MOVES)


@pytest.mark.once
@pytest.mark.skipif(jax.device_count() < 8, reason="one device divides nothing")
@pytest.mark.parametrize("name", UNSERVED)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    (fn, args, specs), mesh = UNSERVED[name], mesh_of("explicit")
    with (
        jax.set_mesh(mesh),
        pytest.raises(ValueError, match=r"cannot be sharded over '\w+' along axis .* jax\.reshard"),
    ):
        jax.jit(fn)(*put(mesh, args, specs))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_forward_pass_of_a_shared_weight_has_no_collective(kind):
    assert not collectives(jax.jit(jbs.matmul).lower(*put(mesh_of(kind), [DENSE, WEIGHT], [BOTH, P()])).compile())


@pytest.mark.once
@pytest.mark.skipif(jax.device_count() < 8, reason="one device needs no partitioning")
def test_programs_on_auto_axes_differ_as_their_operations_do():
    """The persistent cache can be told to ignore all else that tells them apart."""

    def label(layout):
        text = (
            jax.jit(lambda x: jbs.to_sparse(x, layout).blocks).lower(*put(mesh_of("auto"), [DENSE], [BOTH])).as_text()
        )
        return text.split("jbs_operation = ")[1][:64]

    assert label(BAND) == label(layouts.banded(SHAPE, 16, 1, 0)) != label(layouts.banded(SHAPE, 16, 0, 1))
