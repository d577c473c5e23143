"""Embedding lookups and updates with sharded batch axes: under `shard_map`, and on Auto and Explicit meshes."""

import jax
import numpy as np
import pytest

import jbs
from jbs import embedding
from tests.support.sharding import (
    BATCH,
    BOTH,
    P,
    check_batch_axes,
    check_gathered,
    check_refused,
    check_vmap,
    integers,
    normal,
)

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


def request_step(tables, request, cotangent):
    return step(tables, request, cotangent)[0]


CASES = {
    "embedding_bag": (lambda t, r: embedding.lookup(t, r, mode="mean"), [TABLES], REQUEST),
    "step": (step, MANY, REQUEST, normal(*BATCH, 3, 4)),
    "sparse step": (sparse_step, MANY, REQUEST, normal(*BATCH, 3, 4)),
}


@pytest.mark.quick(name="embedding_bag", kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", CASES)
def test_batch_axes_stay_sharded(name, kind):
    check_batch_axes(CASES[name], kind)


@pytest.mark.thorough
@pytest.mark.quick(name="embedding_bag", kind="auto")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["embedding_bag", "step"])
def test_vmap_over_sharded_axes(name, kind):
    check_vmap(CASES[name], kind)


INDIVISIBLE = {
    "a table": (lambda x, r: jbs.embedding_bag(x, r.indices, r.offsets), [normal(8, 4), REQUEST], [P("data"), P()]),
    "requests of a shared step": (request_step, [TABLES, REQUEST, normal(*BATCH, 3, 4)], [P(), BOTH, BOTH]),
    "the bags of a step": (
        request_step,
        [TABLES, embedding.Request(integers(9, 6), np.array([0, 2, 2, 5, 6])), normal(4, 4)],
        [P(), P(), P("data")],
    ),
}


@pytest.mark.quick(name="a table")
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_auto_axes_gather_what_cannot_be_divided(name):
    check_gathered(*INDIVISIBLE[name])


@pytest.mark.once
@pytest.mark.parametrize("name", INDIVISIBLE)
def test_explicit_axes_refuse_what_cannot_be_divided(name):
    check_refused(*INDIVISIBLE[name])
