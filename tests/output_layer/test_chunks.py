"""The output layer in several chunks of rows and of the vocabulary, with counts on and around the chunks' edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.output_layer.checks import POSITIONAL, check_form, draw, normal, on_a_grid, positional_arguments
from tests.support.float64 import assert_all_close, check_program, in_float64

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_chunks")]


def with_gradients(fn):
    return jax.value_and_grad(lambda *args: jnp.exp(fn(*args) / 4).sum(), (0, 1, 2, 3))


@pytest.mark.parametrize("per_round", [3, 4], ids=["two rounds", "one round"])
@pytest.mark.parametrize("form", POSITIONAL)
def test_every_count_of_labelled_rows_with_one_program(rng, chunks_of, form, per_round):
    chunks_of(32, CHUNKS_PER_ROUND=per_round)
    ours, reference = (jax.jit(with_gradients(fn)) for fn in POSITIONAL[form])
    hidden, *others, _ = positional_arguments(rng, (100,), 16, 70)
    for count in (0, 1, 16, 17, 31, 32, 33, 63, 64, 65, 96, 97, 99, 100):
        labels = np.where(rng.permutation(100) < count, rng.integers(70, size=100), -1).astype(np.int32)
        arguments = np.where(labels[:, None] < 0, np.nan, hidden), *others, labels
        assert_all_close(ours(*arguments), in_float64(reference, *arguments), floor=0.01)
    assert ours._cache_size() == 1


@pytest.mark.parametrize(
    ("classes", "dtype", "transpose_weight"),
    [(64, "bfloat16", False), (17, "float32", True), (77, "bfloat16", True), (79, "float16", False)],
)
@pytest.mark.parametrize(("form", "most_rows"), [("loss", 32), ("entropy", 32), ("entropy", 128)])
def test_every_class_is_a_label(rng, chunks_of, form, most_rows, classes, dtype, transpose_weight):
    """The last chunk overlaps the one before, unless the chunks divide the vocabulary."""
    chunks_of(32, MOST_ROWS=most_rows)
    hidden, weight, labels = draw(rng, (90,), 24, classes, dtype, transpose_weight, ignored=0)
    labels[:classes] = rng.permutation(classes)
    check_form(form, hidden, weight, labels, transpose_weight=transpose_weight, bias=normal(rng, classes))


def test_a_smoothed_loss_under_a_cap(rng):
    check_form("loss", *draw(rng, (90,), 24, 77), softcap=3.0, label_smoothing=0.2, z_loss=0.01)


@pytest.mark.parametrize("rows", [[0], [40], [99], [5, 37, 70, 98]], ids=str)
def test_only_some_chunks_have_a_late_peak(rng, rows):
    hidden, weight, labels = on_a_grid(rng, 100, 300, "bfloat16")
    hidden[rows, 0], weight[0, [270, 299]] = 150, 1
    weight[0] -= weight.dtype.type(0.5)
    check_form("loss", hidden, weight, labels, bias=np.zeros(300, np.float32))


@pytest.mark.parametrize("form", POSITIONAL)
def test_vmap_over_weights_with_different_counts(rng, form):
    arguments = [np.stack(x) for x in zip(*(positional_arguments(rng, (70,), 8, 37) for _ in range(3)), strict=True)]
    arguments[-1][0, 5:], arguments[-1][1] = -1, -1
    check_program(lambda fn, *x: with_gradients(jax.vmap(fn))(*x), *POSITIONAL[form], *arguments)


@pytest.mark.parametrize("form", POSITIONAL)
def test_second_derivatives(rng, form):
    *floats, labels = positional_arguments(rng, (50,), 8, 37)

    def program(fn, floats, tangents):
        return jax.jvp(lambda *floats: with_gradients(fn)(*floats, labels), floats, tangents)[1]

    check_program(program, *POSITIONAL[form], floats, [normal(rng, *x.shape) / 4 for x in floats])


@pytest.mark.once
@pytest.mark.parametrize("fn", [jbs.linear_log_probs, jbs.linear_cross_entropy])
def test_the_temporaries_are_not_half_as_large_as_the_logits(rng, fn):
    """This also shows that the other tests here take several chunks."""
    hidden, weight, labels = draw(rng, (1000,), 8, 777)
    gradient = jax.grad(lambda *x: fn(*x, labels).sum(), (0, 1))
    lowered = jax.jit(gradient).lower(hidden, weight)
    assert 0 < lowered.compile().memory_analysis().temp_size_in_bytes < 1000 * 777 * 4 / 2
