"""Bad arguments to lookups and optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import embedding, mx4
from jbs.embedding import Request, Tables, lookup, sparse_grad

pytestmark = pytest.mark.once

X, INDICES, OFFSETS, G = np.ones((4, 2), np.float32), np.arange(3), np.array([0, 1, 3]), np.ones((1, 4), np.float32)
REQUEST, SGD, ADAGRAD = Request(INDICES, OFFSETS), embedding.Optimizer(1, None), embedding.Optimizer(1, 0)


def two(x=X):
    return Tables.from_arrays([x, x])


def huge(*shapes, bags=1):
    tables = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    request = Request(INDICES, jax.ShapeDtypeStruct((bags * len(shapes) + 1,), jnp.int32))
    return jax.eval_shape(lambda arrays, request: lookup(Tables.from_arrays(arrays), request), tables, request)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jbs.embedding_bag(X[0], INDICES, OFFSETS), ValueError, r"table must be \[rows, width\]"),
        (lambda: jbs.embedding_bag(X.astype(int), INDICES, OFFSETS), TypeError, "table must be float32"),
        (lambda: jbs.embedding_bag(X, INDICES / 1, OFFSETS), TypeError, "indices must hold integers"),
        (lambda: jbs.embedding_bag(X, INDICES, [0, 3]), TypeError, "offsets must be a dense array, got list"),
        (lambda: jbs.embedding_bag(X, 1, OFFSETS), ValueError, "indices must have at least one axis"),
        (lambda: jbs.embedding_bag(X, INDICES, OFFSETS[:0]), ValueError, "offsets must have one entry for each bag"),
        (lambda: jbs.embedding_bag(X, INDICES, OFFSETS, weights=X[0]), ValueError, "weights must have one entry"),
        (lambda: jbs.embedding_bag(X, INDICES, OFFSETS, weights=INDICES), TypeError, "weights must be float32"),
        (lambda: jbs.embedding_bag(X, INDICES, OFFSETS, mode="max"), ValueError, "mode must be 'sum' or 'mean'"),
        (lambda: jbs.embedding_bag(np.stack([X] * 2), np.eye(3, dtype=int), OFFSETS), ValueError, "must broadcast"),
        (lambda: Tables.from_arrays(X), TypeError, "arrays must be a list"),
        (lambda: Tables.from_arrays([]), ValueError, "from 1 to 1,024 tables, got 0"),
        (lambda: Tables.from_arrays([X] * 1025), ValueError, "got 1,025"),
        (lambda: Tables.from_arrays([X, X.astype("f2")]), TypeError, r"one dtype.*\[1\] is float16"),
        (lambda: Tables.from_arrays([X, mx4.quantize(X)]), TypeError, "is MX4 in groups of 32"),
        (lambda: Tables.from_arrays([X, X[None]]), ValueError, "the same batch axes"),
        (lambda: Tables.from_arrays([X], feature_to_table=[0, 1]), ValueError, r"feature_to_table\[1\] must be from 0"),
        (lambda: huge((2**30, 1), (2**30, 1)), ValueError, "number of rows in all the tables"),
        (lambda: huge((1, 1), (1, 2**12), bags=2**20), ValueError, "size of the result"),
        (lambda: lookup([X], REQUEST), TypeError, "tables must be Tables"),
        (lambda: lookup(two(), (INDICES, OFFSETS)), TypeError, "request must be a Request"),
        (lambda: lookup(two(), Request(INDICES, OFFSETS[:2])), ValueError, "got 2 for 2 features"),
        (lambda: lookup(two(), Request(INDICES, OFFSETS, None, [2])), ValueError, "length of batch_sizes is 1"),
        (lambda: lookup(two(), Request(INDICES, OFFSETS, features=1)), ValueError, "features is 1 in the request"),
        (lambda: lookup(two(), Request(INDICES, OFFSETS, None, [2, 1])), ValueError, r"sum\(batch_sizes\) \+ 1 = 4"),
        (lambda: jax.jit(lambda n: Request(INDICES, OFFSETS, None, n))(OFFSETS), TypeError, "not traced"),
        (lambda: jax.jit(embedding.validate)(two(), REQUEST), TypeError, "call validate outside jit"),
        (lambda: sparse_grad(two(), REQUEST, G.T), ValueError, r"cotangent must be shaped like .* \(1, 4\)"),
        (lambda: sparse_grad(two(), Request(INDICES, OFFSETS, None, [1, 1]), G), TypeError, "a list of 2 arrays"),
        (lambda: sparse_grad(two(mx4.quantize(X)), REQUEST, G), TypeError, "MX4 tables are for inference"),
        (lambda: sparse_grad(two(), REQUEST, G) + sparse_grad(two(X[1:]), REQUEST, G), ValueError, "tables of shapes"),
        (lambda: sparse_grad(two(), REQUEST, G) * G, TypeError, "real scalar"),
        (lambda: SGD.apply(two(), SGD.init(two()), two()), TypeError, "what embedding.sparse_grad returns"),
        (lambda: SGD.update(two(), (), REQUEST, G), TypeError, "state must be what"),
        (lambda: ADAGRAD.update(two(), SGD.init(two()), REQUEST, G), ValueError, "not that of this optimiser"),
        (lambda: ADAGRAD.update(two(), ADAGRAD.init(two(X[1:])), REQUEST, G), ValueError, "sums of shapes"),
        (lambda: embedding.sgd("0.1"), TypeError, "lr must be a number or a function"),
        (lambda: embedding.sgd(np.inf), ValueError, "lr must be finite"),
        (lambda: embedding.rowwise_adagrad(1, eps=-1), ValueError, "eps must be finite and not negative"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


USES = {
    "validate": embedding.validate,
    "lookup": lookup,
    "embedding_bag": lambda tables, request: jbs.embedding_bag(*tables.arrays, request.indices, request.offsets),
    "closed over": lambda tables, request: jax.jit(lambda tables: lookup(tables, request))(tables),
    "sparse_grad": lambda tables, request: sparse_grad(tables, request, X[:1]),
    "update": lambda tables, request: SGD.update(tables, SGD.init(tables), request, X[:1]),
}


@pytest.mark.quick(use="update")
@pytest.mark.parametrize("array", [np.array, jnp.array], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("use", USES)
def test_pytorchs_offsets_do_not_lose_the_last_bag(use, array):
    tables = Tables.from_arrays([X])
    for rest in ([3, 2], [0, -1], [0, 1]):
        with pytest.raises(ValueError, match=r"offsets end at 2, but there are 4 indices.*append"):
            USES[use](tables, Request(array([1, 2, *rest]), array([0, 2])))
    for rest in ([0, 0], [-1, -5]):
        USES[use](tables, Request(array([1, 2, *rest]), array([0, 2])))


def test_each_request_of_a_batch_has_padding_of_its_own():
    indices, offsets = np.array([[1, 0, 0], [1, 2, -1], [1, 2, 3]]), np.array([[0, 1], [0, 2], [0, 3]])
    assert jbs.embedding_bag(X, indices, offsets)[:, 0, 0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="offsets end at 1"):
        jbs.embedding_bag(X, indices, offsets[::-1])
