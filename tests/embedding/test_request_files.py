"""Files of requests: jbs's own, users' traces, and the Recorder."""

import gzip
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbs import embedding
from jbs.embedding import Recorder, Request, load_requests, save_requests
from tests.support.paths import DATA

pytestmark = pytest.mark.once

# Two features of two bags.
INDICES, OFFSETS, WEIGHTS = np.array([5, 6, 7, -1, 9]), np.array([0, 2, 2, 3, 5]), np.arange(5) / 2
LENGTHS = np.diff(OFFSETS).reshape(2, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.npz"


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array)
        np.testing.assert_array_equal(ours, jnp.asarray(theirs), strict=True)


def samples():
    """What `data/requests_format1.npz` holds."""
    return [
        Request(INDICES, OFFSETS),
        Request(INDICES, OFFSETS[:-1], WEIGHTS.astype(jnp.bfloat16), [1, 2]),
        Request(INDICES[:0], OFFSETS[:1], WEIGHTS[:0].astype(np.float16), features=3),
    ]


@pytest.mark.parametrize("requests", [samples(), []], ids=["samples", "none"])
def test_round_trip(tmp_path, requests):
    save_requests(tmp_path / "no suffix", iter(requests))
    assert os.listdir(tmp_path) == ["no suffix"]
    assert_same(load_requests(tmp_path / "no suffix"), requests)


def test_format_1_still_loads():
    assert_same(load_requests(DATA / "requests_format1.npz"), samples())


@pytest.mark.quick(sigma_B=2)
@pytest.mark.parametrize("sigma_B", [None, 2])
def test_picked_features_give_their_part_of_the_lookup(rng, path, sigma_B):
    requests = embedding.generate_requests(2, 3, 4, 2, 9, weighted=True, sigma_L=2, sigma_B=sigma_B)
    save_requests(path, requests)
    arrays, picks = [rng.normal(size=(9, 1)).astype("f4") for _ in range(4)], [3, 0, 3]
    whole = embedding.lookup(embedding.Tables.from_arrays(arrays), requests[1])
    part = embedding.lookup(
        embedding.Tables.from_arrays(arrays, feature_to_table=picks), load_requests(path, tables=picks)[1]
    )
    expected = [whole[n] for n in picks] if sigma_B else whole[:, np.array(picks)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), part, expected)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["int32", "int64", ">i8", "int16"])
def test_a_users_npz(path, save, dtype):
    save(path, indices=INDICES.astype(dtype), offsets=OFFSETS.astype(dtype), weights=WEIGHTS, labels=np.ones(2))
    assert_same(load_requests(path), [Request(INDICES, OFFSETS, WEIGHTS)])
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert_same(
        load_requests(path, tables=[1], features=2),
        [Request(INDICES[2:], np.array([0, 1, 3]), WEIGHTS[2:], features=1)],
    )


# Two features of three bags, as [features, B] lengths, and each bag's indices.
SIZES, BAGS = np.array([[2, 0, 1], [1, 3, 1]]), [[[1, 2], [], [3]], [[4], [5, 6, 7], [8]]]
BY_FEATURE, BY_EXAMPLE = np.arange(1, 9), np.array([1, 2, 4, 5, 6, 7, 3, 8])
PADDED = np.array([[bag + [-1] * (3 - len(bag)) for bag in feature] for feature in BAGS])


def ends(lengths):
    return np.append(0, np.cumsum(lengths))


def bags_of(request):
    """Each index, if it has no weight, or else the weight."""
    values = np.asarray(request.indices if request.weights is None else request.weights)
    pairs = itertools.pairwise(np.asarray(request.offsets))
    return [values[start:stop][np.asarray(request.indices)[start:stop] >= 0].tolist() for start, stop in pairs]


FORMS = {
    "TorchRec": ({"values": BY_FEATURE, "lengths": SIZES.ravel()}, {"features": 2}),
    "TorchRec, two axes": ({"values": BY_FEATURE, "lengths": SIZES}, {}),
    "TorchRec, stacked": ({"values": BY_FEATURE[None], "lengths": SIZES.reshape(1, 6)}, {"features": 2}),
    "per_sample_weights": ({"indices": 0 * BY_FEATURE, "lengths": SIZES, "per_sample_weights": BY_FEATURE}, {}),
    "transposed lengths": ({"indices": BY_FEATURE, "offsets": ends(SIZES), "lengths": SIZES.T}, {}),
    "example by example": (
        {"indices": BY_EXAMPLE, "weights": BY_EXAMPLE, "offsets": ends(SIZES.T), "lengths": SIZES.T},
        {"features": 2},
    ),
    "padded": ({"indices": PADDED}, {"features": 2}),
    "padded with 0": ({"indices": PADDED.clip(0).swapaxes(0, 1)}, {"features": 2, "padding_index": 0}),
    "padded, with lengths": ({"indices": abs(PADDED), "lengths": SIZES, "weights": PADDED}, {"features": 2}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_traces_take(path, form):
    arrays, options = FORMS[form]
    np.savez(path, **arrays)
    assert bags_of(*load_requests(path, **options)) == BAGS[0] + BAGS[1]
    assert bags_of(*load_requests(path, tables=[1], **options)) == BAGS[1]


def test_fewer_examples_than_features_are_not_looked_up_as_features(path):
    np.savez(path, indices=BY_FEATURE, offsets=ends(SIZES), lengths=SIZES)  # Here the two rows are examples.
    tables = embedding.Tables.from_arrays([np.ones((9, 4), "f")] * 3)
    with pytest.raises(ValueError, match="features is 2 in the request, but there are 3"):
        embedding.lookup(tables, *load_requests(path))
    assert bags_of(*load_requests(path, features=3)) == [BAGS[row][column] for column in range(3) for row in range(2)]


@pytest.mark.parametrize("count", [7, 9])
def test_reordered_bags_need_a_weight_for_each_index(path, count):
    np.savez(path, indices=BY_EXAMPLE, weights=np.ones(count), offsets=ends(SIZES.T), lengths=SIZES.T)
    with pytest.raises(ValueError, match=r"cannot load .*one entry for each index"):
        load_requests(path, features=2)


def test_padded_indices_of_one_feature(path):
    np.savez(path, indices=PADDED[1])
    assert bags_of(*load_requests(path)) == BAGS[1]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (
            {"indices": BY_EXAMPLE, "offsets": ends(SIZES.T), "lengths": SIZES.T},
            {},
            r"or \[B, features\]: give features",
        ),
        ({"values": BY_EXAMPLE, "lengths": SIZES.T}, {"features": 2}, "nothing shows whether"),
        (
            {"indices": np.arange(6), "offsets": np.arange(7), "lengths": 0 * SIZES.T + 1},
            {"features": 2},
            "nothing shows",
        ),
        ({"indices": PADDED[0].clip(0)}, {}, "give padding_index=0"),
        ({"indices": PADDED}, {}, r"or \[B, features, L\]"),
        ({"indices": PADDED[0]}, {"features": 3}, "no axis of features"),
        ({"values": BY_FEATURE, "lengths": SIZES}, {"padding_index": 0}, "no such array"),
        ({"values": BY_FEATURE, "lengths": 2 * SIZES}, {}, "lengths sum to 16"),
        ({"values": BY_FEATURE, "lengths": SIZES[0]}, {}, "there are 8 indices"),
        ({"indices": BY_FEATURE, "lengths": SIZES, "weight": BY_FEATURE}, {}, "name it weights"),
        ({"indices": BY_FEATURE, "lengths": SIZES, "values": BY_FEATURE / 2}, {}, "name it weights"),
        ({"indices": BY_FEATURE, "weights": BY_FEATURE, "per_sample_weights": BY_FEATURE}, {}, "has both"),
    ],
)
def test_an_ambiguous_trace(path, arrays, options, message):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        load_requests(path, **options)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["concrete", "traced"])
def test_requests_from_lengths_and_from_padded_indices(transform):
    requests = [
        transform(Request.from_lengths)(BY_FEATURE, SIZES, BY_FEATURE.astype("f")),
        transform(Request.from_padded)(PADDED, PADDED.astype("f")),
        transform(lambda x: Request.from_padded(x, padding_index=0))(jnp.asarray(PADDED.clip(0))),
        transform(lambda lengths: Request.from_padded(abs(PADDED), lengths=lengths))(SIZES),
    ]
    for request in requests:
        assert (bags_of(request), request.features) == (BAGS[0] + BAGS[1], 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Request.from_lengths(BY_FEATURE, SIZES.T, features=2), r"\[2, B\], got shape \(3, 2\)"),
        (lambda: Request.from_lengths(BY_FEATURE, -SIZES), "from 0 to 8, but holds -2"),
        (lambda: Request.from_padded(BY_FEATURE), r"\[B, L\]"),
        (lambda: Request.from_padded(PADDED, PADDED[0]), "weights must have the shape"),
        (lambda: Request.from_padded(PADDED, lengths=SIZES.T), "lengths must have shape"),
        (lambda: Request.from_padded(PADDED, lengths=SIZES + 1), "from 0 to 3, but holds 4"),
    ],
)
def test_bad_lengths_or_padded_indices(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_other_arrays_are_not_read(path):
    np.savez(path, indices=INDICES, offsets=OFFSETS, settings={"rows": 10})
    assert_same(load_requests(path), [Request(INDICES, OFFSETS)])


def test_a_damaged_name_does_not_drop_an_array(path):
    np.savez(path, indices=INDICES, offsets=OFFSETS, weights=WEIGHTS)
    path.write_bytes(b"weighty.npy".join(path.read_bytes().rsplit(b"weights.npy", 1)))
    with pytest.raises(ValueError, match="damaged"):
        load_requests(path)


def test_requests_of_one_shape_keep_one_when_picked(path):
    np.savez(path, indices=[[4, 5, 6], [7, 8, 9]], offsets=[[0, 1, 3], [0, 2, 3]], weights=np.ones(3))
    first, second = load_requests(path, tables=[0], features=2)
    assert (first.indices.tolist(), first.offsets.tolist(), first.weights.tolist()) == ([4, -1], [0, 1], [1, 0])
    assert (second.indices.tolist(), second.offsets.tolist()) == ([7, 8], [0, 2])


def test_a_users_stack_of_padded_requests(path):
    padded = np.asfortranarray([[*INDICES, 0], [*INDICES[::-1], -1]])
    np.savez(path, indices=padded, offsets=OFFSETS, batch_sizes=[3, 1])
    assert_same(load_requests(path), [Request(row, OFFSETS, None, (3, 1)) for row in padded])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"offsets": None}, {}, r"named indices and offsets, but has \['indices'\]"),
        ({"indices": INDICES + 2**31 - 7}, {}, r"indices\[2\] is 2147483648, which does not fit in int32"),
        ({"offsets": OFFSETS.astype("u8") << 40}, {}, r"offsets\[1\] is \d+, which does not fit"),
        ({"weights": WEIGHTS * 1e60}, {}, r"weights\[1\] is .* which does not fit in float32"),
        ({"indices": INDICES / 1}, {}, "indices must hold integers, got float64"),
        ({"indices": np.array([[1], [2, 3]], object)}, {}, "indices.npy .* no plain array of numbers"),
        ({"indices": INDICES[:4]}, {}, "past the end of the 4 indices"),
        ({"offsets": OFFSETS[::-1]}, {}, r"offsets\[0\] is 5"),
        ({"offsets": OFFSETS[:-1]}, {}, "only the start of each bag"),
        ({"offsets": OFFSETS[:0]}, {}, "got none"),
        ({"offsets": OFFSETS[None]}, {}, "offsets must have one axis"),
        ({"weights": WEIGHTS[1:]}, {}, "one entry for each index"),
        ({"lengths": LENGTHS[::-1]}, {}, "not the steps between its offsets"),
        ({"batch_sizes": [2, 3]}, {}, r"sum\(batch_sizes\)"),
        ({"indices": [INDICES] * 2, "offsets": [OFFSETS] * 3}, {}, "2 rows, one a request, but its offsets have 3"),
        ({"indices": [INDICES] * 2, "offsets": [OFFSETS, 2 * OFFSETS]}, {}, r"in request 1, offsets\[3\] is 6"),
        ({}, {"tables": [0]}, "give features= too"),
        ({}, {"features": 3}, "5 for 3 features"),
        ({"lengths": LENGTHS}, {"features": 4}, "features is 4, but it has 2"),
        ({"lengths": LENGTHS}, {"tables": [2]}, "only 2 features"),
    ],
)
def test_an_inconsistent_trace(path, changes, options, message):
    np.savez(
        path, **{name: x for name, x in ({"indices": INDICES, "offsets": OFFSETS} | changes).items() if x is not None}
    )
    with pytest.raises(ValueError, match=f"cannot load .*trace.npz.*{message}"):
        load_requests(path, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jbs_requests": np.array([2, 3])}, "format version 2.*upgrade"),
        ({"2/features": None}, "damaged: it has 12 arrays"),
        ({"2/features": None, "4/indices": INDICES}, "numbered from 0"),
        ({"1/offsets": None, "1/starts": OFFSETS}, "in request 1, its offsets are missing"),
        ({"1/weights_dtype": np.array("int8")}, "weights and a floating weights_dtype together"),
        ({"0/offsets": OFFSETS * 2}, "past the end"),
    ],
)
def test_an_edited_file(path, changes, message):
    save_requests(path, samples())
    np.savez(path, **{name: x for name, x in (dict(np.load(path)) | changes).items() if x is not None})
    with pytest.raises(ValueError, match=message):
        load_requests(path)


@pytest.mark.slow
def test_a_cut_or_damaged_file_never_loads_as_something_else(rng, path):
    save_requests(path, samples())
    whole = path.read_bytes()
    for content in (whole, gzip.compress(whole)):
        for size in (0, 1, 2, 30, len(content) // 2, len(content) - 1):
            path.write_bytes(content[:size])
            with pytest.raises(ValueError, match=r"truncated|empty|neither"):
                load_requests(path)
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ (1 << rng.integers(8))]) + whole[position + 1 :])
        try:
            loaded = load_requests(path)
        except ValueError as error:
            assert "cannot load" in str(error)
        except ImportError:
            assert position < 2  # It now begins like a pickle.
        else:
            assert_same(loaded, samples())


def test_a_refused_save_leaves_the_old_file(path):
    save_requests(path, samples())
    with pytest.raises(ValueError, match=r"requests\[1\]: offsets\[0\] is 5"):
        save_requests(path, [samples()[0], Request(INDICES, OFFSETS[::-1])])
    with pytest.raises(TypeError, match="a list of Requests"):
        save_requests(path, samples()[0])
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda request: save_requests(path, [request]))(samples()[0])
    assert_same(load_requests(path), samples())


def test_a_pt_trace_without_pytorch(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path.write_bytes(b"\x80\x02")
    with pytest.raises(ImportError, match="needs PyTorch"):
        load_requests(path)


class Payload:
    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pt_traces(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "trace.pt"
    indices, offsets, lengths, weights = map(torch.as_tensor, (INDICES, OFFSETS, LENGTHS, WEIGHTS))
    for is_zip in (True, False):
        torch.save((indices, offsets.int(), lengths), path, _use_new_zipfile_serialization=is_zip)
        assert_same(load_requests(path), [Request(INDICES, OFFSETS, features=2)])
        whole = path.read_bytes()
        path.write_bytes(gzip.compress(whole))
        assert_same(load_requests(path, tables=[0]), [Request(INDICES[:2], OFFSETS[:3], features=1)])
        for size in range(2, len(whole), 7):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match="damaged"):
                load_requests(path)

    torch.save(
        {"indices": indices, "offsets": offsets, "weights": weights.bfloat16().requires_grad_(), "step": 3}, path
    )
    assert_same(load_requests(path), [Request(INDICES, OFFSETS, WEIGHTS.astype(jnp.bfloat16))])
    payload = Payload()
    payload.path = str(tmp_path / "ran")
    for saved, message in ((indices, "a tuple of tensors"), ((indices, offsets, payload), "could run code")):
        torch.save(saved, path)
        with pytest.raises(ValueError, match=message):
            load_requests(path)
    assert not os.path.exists(payload.path)


def request_of(step):
    return Request(jnp.arange(3, dtype=jnp.int32) + step, jnp.array([0, 1, 3]), jnp.ones(3) / 2, (1, 1))


@pytest.mark.thorough
def test_the_recorder_in_a_scan_under_grad_and_checkpoint(path):
    tables = embedding.Tables.from_arrays([jnp.ones((20, 1))] * 2)
    with Recorder(path, start=4, count=3) as recorder:

        @jax.checkpoint
        def loss(scale, step):
            request = request_of(step)
            recorder.record(step, Request(request.indices, request.offsets, request.weights * scale, (1, 1)))
            return jnp.sin(scale) * embedding.lookup(tables, request)[0].sum()

        train = jax.jit(lambda steps: jax.lax.map(lambda step: jax.value_and_grad(loss)(1.0, step), steps))
        train(jnp.arange(10)[::-1])
    train(jnp.arange(10))
    train(jnp.arange(5))
    assert_same(load_requests(path), [request_of(step) for step in (4, 5, 6)])


def test_the_recorder_eagerly_and_under_vmap(path):
    reused = np.zeros(1, np.int32)
    with Recorder(path, start=0, count=3) as recorder:
        for step in range(2):
            reused[0] = step
            recorder.record(step, Request(reused, np.arange(2)))
        jax.vmap(lambda step, n: recorder.record(step, Request(n[None], jnp.arange(2))))(
            jnp.array([2, 2, 3]), jnp.arange(7, 10)
        )
    assert sorted(request.indices.item() for request in load_requests(path)) == [0, 1, 7, 8]


def test_a_function_that_was_compiled_earlier_records_too(path):
    recorders = []
    serve = jax.jit(lambda step, request: [recorder.record(step, request) for recorder in recorders])
    serve(0, request_of(0))
    for start in (0, 1):
        with Recorder(path, start, 1) as recorder:
            recorders[:] = [recorder]
            for step in range(2):
                serve(step, request_of(step))
        assert_same(load_requests(path), [request_of(start)])


@pytest.mark.parametrize(("start", "kept"), [(0, [request_of(0)]), (5, samples())], ids=["captured", "nothing yet"])
def test_a_loop_that_fails_loses_nothing(path, start, kept):
    save_requests(path, samples())
    with pytest.raises(OSError, match="the loop's own"), Recorder(path, start, 9) as recorder:
        jax.jit(recorder.record)(0, request_of(0))
        raise OSError(5, "the loop's own")
    assert os.listdir(path.parent) == [path.name]
    assert_same(load_requests(path), kept)


def test_the_recorder_warns_of_an_empty_window_and_of_bad_offsets(path):
    with pytest.warns(UserWarning, match="no step from 5 to 6 ran"), Recorder(path, 5, 2) as recorder:
        recorder.record(4, request_of(4))
    assert load_requests(path) == []
    bad = Request(INDICES, np.array([1, 3, 2, 99]))
    with pytest.warns(UserWarning, match=r"in step 0, offsets\[0\] is 1"), Recorder(path, 0, 1) as recorder:
        recorder.record(0, bad)
    tables = embedding.Tables.from_arrays([jnp.eye(10)])
    np.testing.assert_array_equal(embedding.lookup(tables, *load_requests(path)), embedding.lookup(tables, bad))


def test_the_recorder_refuses_early(path):
    with pytest.raises(FileNotFoundError), Recorder(path / "missing" / "trace.npz", 0, 1):
        pytest.fail("the loop must not start")
    with pytest.raises(RuntimeError, match="inside `with"):
        Recorder(path, 0, 1).record(0, request_of(0))
    with Recorder(path, 0, 0) as recorder, pytest.raises(TypeError, match="step must be an integer scalar"):
        recorder.record(0.5, request_of(0))
