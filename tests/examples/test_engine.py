"""The engine's greedy tokens are those of a dense model, however the requests are scheduled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.llama.chat import Chat
from examples.llama.paged import layer, sample_in_one_call
from examples.llama.pretrained import read_config, read_weights
from examples.serve import engine as engine_module
from examples.serve.__main__ import SAMPLE_PROMPTS, SAMPLE_SYSTEM
from examples.serve.engine import Engine, Request
from tests.examples.checkpoints import save_model
from tests.examples.reference import DenseLlama

pytestmark = pytest.mark.once

# Most tests use these sizes, so that they share the two compiled steps.
SIZES = {"slots": 3, "token_budget": 8, "pages": 16, "page_size": 4, "max_length": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def make_engine(folder, dtype="float32", **options):
    config = read_config(folder)
    engine = Engine(config, read_weights(folder, config, jnp.dtype(dtype)), **SIZES | options)
    # Reading a slot that was never written then gives NaN, which the engine reports.
    engine.pools = jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), engine.pools)
    return engine


def run(engine, requests):
    for request in requests:
        engine.submit(request)
    for _ in range(1000):
        if engine.busy:
            engine.step()
    assert all(request.done for request in requests)
    assert not any(engine.allocator.references)
    assert len(engine.allocator.free) == len(engine.allocator.references)


def check(engine, dense, requests):
    run(engine, requests)
    expected = [dense.greedy(request.prompt, request.max_new_tokens, engine.stop_tokens) for request in requests]
    assert [request.answer for request in requests] == expected


def tokens(rng, count):
    return rng.integers(256, size=count).tolist()


@pytest.fixture
def batches(monkeypatch):
    """Records what the engine gives to the model."""
    seen, run_model = [], Engine.run_model

    def recording(engine, batch):
        seen.append(batch)
        return run_model(engine, batch)

    monkeypatch.setattr(Engine, "run_model", recording)
    return seen


def row_counts(batch):
    return np.minimum(batch.kv_lengths, 1) if batch.q_starts is None else np.diff(batch.q_starts)


def test_unequal_prompts_in_chunks_on_few_slots(tiny, dense, rng, batches):
    lengths = [(1, 9), (19, 3), (8, 1), (4, 12), (9, 6), (2, 2), (23, 7), (5, 5)]
    requests = [Request(tokens(rng, length), new) for length, new in lengths]
    check(make_engine(tiny), dense, requests)
    assert len({token for request in requests for token in request.answer}) > 20
    assert {(len(batch.tokens), batch.q_starts is None) for batch in batches} == {(8, False), (3, True)}
    assert any(1 in row_counts(batch) and row_counts(batch).max() > 1 for batch in batches)
    assert sum(row_counts(batch).sum() for batch in batches) == sum(length + new - 1 for length, new in lengths)


def test_a_common_prefix_is_written_once(tiny, dense, rng, batches):
    prefix, engine = tokens(rng, 14), make_engine(tiny)
    requests = [Request(prefix + tokens(rng, length), 5) for length in (1, 6, 3, 2, 7)]
    check(engine, dense, requests)
    assert engine.stats.shared_tokens == 4 * 12
    shared = requests[0].pages[:3]
    assert all(request.pages[:3] == shared for request in requests)
    written = [
        (table[position // 4], position % 4)
        for batch in batches
        for table, length, rows in zip(batch.page_table, batch.kv_lengths, row_counts(batch), strict=True)
        for position in range(length - rows, length)
    ]
    assert all(written.count((page, slot)) == 1 for page in shared for slot in range(4))


def test_equal_prompts_that_fill_their_pages(tiny, dense, rng):
    prompt, engine = tokens(rng, 8), make_engine(tiny)
    check(engine, dense, [Request(prompt, new) for new in (1, 6, 4)])
    check(engine, dense, [Request(prompt, 3)])
    assert engine.stats.shared_tokens == 3 * 4


def test_requests_wait_for_pages(tiny, dense, rng, batches):
    """No two of these fit in the pool together, and one needs all of it."""
    requests = [Request(tokens(rng, length), 6) for length in (30, 58, 27)]
    check(make_engine(tiny), dense, requests)
    assert all(np.count_nonzero(batch.kv_lengths) == 1 for batch in batches)


def test_requests_that_arrive_at_random_and_compete_for_pages(tiny, dense, rng):
    prefixes, engine, requests = [tokens(rng, 24) for _ in range(3)], make_engine(tiny), []
    for _ in range(30):
        prompt = prefixes[rng.integers(3)][: rng.integers(25)] + tokens(rng, rng.integers(1, 12))
        requests.append(Request(prompt, int(rng.integers(1, 8))))
        engine.submit(requests[-1])
        for _ in range(rng.integers(4)):
            engine.step()
    run(engine, [])
    assert engine.stats.shared_tokens > 0
    assert [r.answer for r in requests] == [dense.greedy(r.prompt, r.max_new_tokens) for r in requests]


def test_a_stop_token_ends_the_answer(tiny, dense, rng):
    request = Request(tokens(rng, 5), 10)
    engine = make_engine(tiny, stop_tokens={dense.greedy(request.prompt, 4)[-1]})
    check(engine, dense, [request, Request(tokens(rng, 7), 10)])
    assert len(request.answer) <= 4


def test_nothing_compiles_after_the_warm_up(tiny, rng):
    engine = make_engine(tiny)
    donated = engine.pools
    engine.warm_up()
    assert all(pool.is_deleted() for pool in jax.tree.leaves(donated))
    assert all(np.isnan(pool).all() for pool in engine.pools)
    compiled = layer._cache_size(), sample_in_one_call._cache_size()
    run(engine, [Request(tokens(rng, length), 4) for length in (3, 17, 9, 1)])
    assert (layer._cache_size(), sample_in_one_call._cache_size()) == compiled


@pytest.mark.quick(decode_only=False)
@pytest.mark.parametrize("decode_only", [False, True])
def test_the_step_does_not_copy_the_pools(tiny, decode_only):
    """A GPU's matrix products need scratch memory too, so the step is compared with that of a small pool."""
    engine = make_engine(tiny, pages=4096)
    steps = (
        sample_in_one_call.lower(e.config, e.weights, e.pools, e.pack([], decode_only), e.key, 0.0)
        for e in (make_engine(tiny), engine)
    )
    small, large = (step.compile().memory_analysis() for step in steps)
    pool = engine.pools[0][0].nbytes
    assert large.alias_size_in_bytes == 2 * pool * engine.config.layers
    assert large.temp_size_in_bytes - small.temp_size_in_bytes < pool // 2


@pytest.mark.thorough
def test_samples_follow_the_dense_distribution(tiny, dense):
    requests, logits = [Request([7, 8, 9], 1) for _ in range(600)], dense.logits([7, 8, 9]).astype(np.float64) / 0.5
    run(make_engine(tiny, temperature=0.5), requests)
    expected = logits - np.log(np.exp(logits).sum())
    drawn = np.array([request.answer[0] for request in requests])
    np.testing.assert_allclose([request.log_probs[0] for request in requests], expected[drawn], atol=2e-2)
    assert abs(np.bincount(drawn, minlength=len(logits)) / len(drawn) - np.exp(expected)).max() < 0.07


@pytest.mark.thorough
def test_the_step_as_one_program(tiny, dense, rng, monkeypatch):
    monkeypatch.setattr(engine_module, "sample", sample_in_one_call)
    check(make_engine(tiny), dense, [Request(tokens(rng, length), 4) for length in (11, 3)])


def test_new_weights_do_not_read_the_pages_of_the_old(tiny, dense, rng):
    engine, prompt = make_engine(tiny), tokens(rng, 21)
    weights = read_weights(tiny, engine.config, jnp.dtype("float32"))
    engine.replace_weights(jax.tree.map(jnp.negative, weights) | {"embedding": weights["embedding"][::-1]})
    run(engine, [Request(prompt, 1)])
    engine.replace_weights(weights)
    check(engine, dense, [Request(prompt, 6)])


@pytest.mark.thorough
@pytest.mark.quick(name="llama3")
@pytest.mark.parametrize("name", ["llama3", "older", "multi_head"])
def test_other_models_of_the_family(tmp_path, rng, name):
    changes = {
        "llama3": {
            "shards": 3,
            "dtype": jnp.bfloat16,
            "tie_word_embeddings": False,
            "head_dim": 32,
            "rope_parameters": LLAMA3 | {"rope_theta": 2000.0},
        },
        "older": {"dtype": np.float16, "rope_scaling": LLAMA3},
        "multi_head": {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    }
    folder = save_model(tmp_path, **changes[name])
    check(make_engine(folder), DenseLlama(folder, 32), [Request(tokens(rng, length), 8) for length in (21, 6)])


@pytest.mark.thorough
@pytest.mark.quick(dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_picks_tokens_that_are_nearly_the_best(tiny, dense, rng, dtype):
    request = Request(tokens(rng, 13), 8)
    run(make_engine(tiny, dtype), [request])
    for index, token in enumerate(request.answer):
        logits = dense.logits(request.prompt + request.answer[:index])
        assert logits[token] > logits.max() - 0.3


@pytest.mark.parametrize(
    ("options", "prompt", "new", "message"),
    [
        ({}, [1] * 60, 5, "60 tokens of prompt and up to 5 of answer can never fit in the pool, which holds 64"),
        ({"max_length": 10}, [1] * 8, 3, "can never fit in a slot, which holds 10"),
        ({}, [1] * 129, 1, "can never fit in the model's context, which holds 128"),
        ({}, [], 1, "at least one token"),
        ({}, [1], 0, "at least one token"),
        ({}, [259], 1, "outside the model's vocabulary"),
        ({"token_budget": 2}, [1], 1, "too small to give each of 3 slots a token"),
    ],
)
def test_requests_that_could_never_run(tiny, options, prompt, new, message):
    with pytest.raises(ValueError, match=message):
        make_engine(tiny, **options).submit(Request(prompt, new))


def test_logits_that_are_not_finite(tiny):
    engine = make_engine(tiny)
    engine.weights["norm"] *= jnp.inf
    with pytest.raises(FloatingPointError, match="not finite in float32"):
        run(engine, [Request([1, 2], 1)])


@pytest.mark.slow
def test_smollm2(smollm2):
    chat = Chat(smollm2)
    requests = [
        Request(chat.encode(prompt, SAMPLE_SYSTEM), 8) for prompt in SAMPLE_PROMPTS[0:4:3] + SAMPLE_PROMPTS[7:8]
    ]
    length = max(request.max_length for request in requests)
    sizes = {"slots": 2, "token_budget": 32, "pages": 10, "page_size": 16, "max_length": length}
    engine = make_engine(smollm2, stop_tokens=chat.stop_tokens, **sizes)
    check(engine, DenseLlama(smollm2, length), requests)
    assert engine.stats.shared_tokens >= 64
    assert "Paris" in chat.tokenizer.decode(requests[0].answer)
