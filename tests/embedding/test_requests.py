"""Generated requests, and `validate`."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbs.embedding import Request, Tables, generate_requests, validate

pytestmark = pytest.mark.once


def bags_of(request):
    indices, offsets = request.indices.tolist(), request.offsets.tolist()
    return [indices[start:stop] for start, stop in itertools.pairwise(offsets)]


@given(
    alpha=st.sampled_from([0.5, 1.0001, 1.15, 3, 1000]),
    rows=st.sampled_from([6, 7, 1000, 10**6]),
    reuse=st.sampled_from([0, 0.5, 1]),
    sigma_L=st.sampled_from([None, 4]),
    sigma_B=st.sampled_from([None, 5]),
    seed=st.integers(0, 2**40),
)
def test_requests_are_valid_and_seeded(alpha, rows, reuse, sigma_L, sigma_B, seed):
    options = {"alpha": alpha, "reuse": reuse, "sigma_L": sigma_L, "sigma_B": sigma_B, "weighted": True}
    requests, again, other = (generate_requests(3, 4, 2, 6, rows, **options, seed=n) for n in (seed, seed, seed + 1))
    jax.tree.map(np.testing.assert_array_equal, requests, again)
    assert requests[0].weights.tolist() != other[0].weights.tolist()
    assert len(requests) == 3
    for request in requests:
        validate(Tables.from_arrays([jnp.zeros((rows, 0))] * 2), request)
        assert request.offsets.tolist() == requests[0].offsets.tolist()
        assert len(request.indices) == len(request.weights) == request.offsets[-1]
        assert (request.indices >= 0).all()
        assert alpha <= 1 or all(len(set(bag)) == len(bag) for bag in bags_of(request))


def test_uniform_indices_and_normal_weights():
    (request,) = generate_requests(1, 1000, 2, 20, 8, weighted=True)
    np.testing.assert_allclose(np.bincount(request.indices), 5000, rtol=0.05)
    np.testing.assert_allclose([request.weights.mean(), request.weights.std()], [0, 1], atol=0.02)


@pytest.mark.quick(length=4)
@pytest.mark.parametrize(("alpha", "length"), [(1.15, 1), (1.15, 6), (2.5, 4)])
def test_zipf_matches_drawing_until_a_bag_is_full(rng, alpha, length):
    rows, expected = 50, collections.Counter()
    draws = iter(((rng.zipf(alpha, 2_000_000) - 1) % rows).tolist())
    for _ in range(10_000):
        bag = set()
        while len(bag) < length:
            bag.add(next(draws))
        expected.update(bag)
    requests = generate_requests(2, 5000, 1, length, rows, alpha=alpha)
    counts = [np.bincount(request.indices, minlength=rows) for request in requests]
    np.testing.assert_allclose(np.sort(sum(counts)), sorted(expected[row] for row in range(rows)), atol=150, rtol=0.02)
    assert counts[0].argmax() == counts[1].argmax() != 0  # The same rows stay popular, and are not the first ones.


def test_a_steep_law_fills_a_bag_as_long_as_the_table():
    (request,) = generate_requests(1, 2, 1, 300, 300, alpha=8)
    assert [sorted(bag) for bag in bags_of(request)] == [list(range(300))] * 2


@pytest.mark.parametrize("alpha", [1, 1.01])
def test_reuse(alpha):
    requests = generate_requests(3, 200, 2, 5, 10**9, alpha=alpha, reuse=0.3)
    for before, after in itertools.pairwise(requests):
        np.testing.assert_allclose(np.asarray(before.indices == after.indices).reshape(2, -1).mean(1), 0.3, atol=0.003)


def test_bag_lengths():
    normal = np.diff(generate_requests(1, 2000, 2, 20, 100, sigma_L=3)[0].offsets)
    np.testing.assert_allclose([normal.mean(), normal.std()], [20, 3], atol=0.15)
    assert np.diff(generate_requests(1, 100, 2, 1, 100, sigma_L=5)[0].offsets).min() == 0
    assert set(np.diff(generate_requests(1, 100, 2, 3, 100, sigma_L=5, length_dist="uniform")[0].offsets)) == {3, 4, 5}


def test_batch_sizes():
    assert generate_requests(1, 8, 3, 1, 10, num_ranks=4)[0].batch_sizes is None
    normal = generate_requests(1, 50, 400, 1, 10, sigma_B=4, num_ranks=4)[0].batch_sizes
    np.testing.assert_allclose([np.mean(normal), np.std(normal)], [200, 8], atol=1)
    assert min(generate_requests(1, 1, 100, 1, 10, sigma_B=3)[0].batch_sizes) == 1
    assert set(generate_requests(1, 2, 50, 1, 10, sigma_B=4, batch_size_dist="uniform")[0].batch_sizes) == {2, 3, 4}


def test_pruning():
    for request in generate_requests(2, 10, 3, 4, 100, emulate_pruning=True, reuse=0.5):
        assert (request.indices.reshape(3, -1) == -1).sum(1).tolist() == [5, 5, 5]


@pytest.mark.parametrize("alpha", [1, 2])
def test_nothing_to_generate(alpha):
    assert generate_requests(0, 2, 2, 2, 2, alpha=alpha) == []
    assert generate_requests(2, 0, 2, 2, 2, alpha=alpha, reuse=0.5)[1].offsets.tolist() == [0]
    assert generate_requests(2, 1, 2, 0, 2, alpha=alpha, emulate_pruning=True)[1].offsets.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"B": -1}, ValueError, "B must be from 0"),
        ({"L": 2.5}, TypeError, "L must be an int"),
        ({"E": 0}, ValueError, "must be at least 1"),
        ({"alpha": 1.2, "L": 11}, ValueError, "L must be at most E"),
        ({"alpha": np.nan}, ValueError, "alpha must be from"),
        ({"reuse": 1.5}, ValueError, "reuse must be from 0 to 1"),
        ({"sigma_L": -1}, ValueError, "sigma_L must be from 0"),
        ({"sigma_L": 2, "length_dist": "uniform"}, ValueError, "upper bound of a uniform L, must be from 3"),
        ({"batch_size_dist": "zipf"}, ValueError, "batch_size_dist must be"),
        ({"B": 2**30, "T": 4}, ValueError, "number of bags"),
        ({"L": 2**30}, ValueError, "number of indices"),
        ({"iters": 2**30, "L": 10**6}, ValueError, "the requests would take"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        generate_requests(**{"iters": 1, "B": 2, "T": 2, "L": 3, "E": 10} | options)


TABLES = Tables.from_arrays([jnp.zeros((4, 1)), jnp.zeros((9, 2))], feature_to_table=[1, 0])


def test_validate_accepts_pruned_rows_and_padding():
    assert validate(TABLES, Request(np.array([8, -1, 3, -99, -7]), np.array([0, 2, 2, 3, 3]))) is None


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([8, 3, 4, 5], [0, 1, 1, 2, 4], r"^indices\[2\] is 4, but bag 1 of feature 1 reads table 0, which has 4 rows"),
        ([0, -2, 9], [0, 0, 3, 3, 3], r"^indices\[1\] is -2, but bag 1 of feature 0 reads table 1"),
        ([2**32], [0, 1, 1, 1, 1], r"^indices\[0\] is 2147483647 or more"),
        ([99, 0], [1, 1, 1, 2, 2], r"^offsets\[0\] is 1"),
        ([99, 0], [0, 2, 1, 3, 2], r"^offsets\[2\] is 1, which is less than the 2 before it"),
        ([0, 0], [0, 1, 3, 2, 2], r"^offsets\[2\] is 3, which is past the end of the 2 indices"),
        ([[0], [9]], [0, 1, 1, 1, 1], r"^in request \[1\] of the batch, indices\[0\] is 9"),
    ],
)
def test_validate_names_the_first_fault(indices, offsets, message):
    with pytest.raises(ValueError, match=message):
        validate(TABLES, Request(np.array(indices), np.array(offsets)))
