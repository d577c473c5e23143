"""`python -m examples.selected.retrieval`: NSA learns a task that a window of the same cost cannot."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

from examples.selected import retrieval
from examples.selected.retrieval import BLOCK, FAR, NEEDLES, VALUES
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.large, pytest.mark.usefixtures("default_promotion")]


def test_each_question_has_one_far_needle_and_few_lie_in_the_first_block(rng):
    keys, values, answers = retrieval.sample(rng, 64)
    matches = keys[:, -NEEDLES:, None] == keys[:, None, :-NEEDLES]
    places = matches.argmax(-1)
    assert (matches.sum(-1) == 1).all()
    assert places.max() < FAR
    assert (places < BLOCK).mean() < 0.1
    assert (values[:, -NEEDLES:] == VALUES).all()
    np.testing.assert_array_equal(np.take_along_axis(values, places, -1), answers)


def test_the_needles_cannot_affect_the_window_model(rng):
    model, batch = retrieval.Model(retrieval.WindowAttention, nnx.Rngs(0)), retrieval.sample(rng, 2)
    changed = batch.values.copy()
    changed[:, :FAR] = (changed[:, :FAR] + 1) % VALUES
    np.testing.assert_array_equal(model(batch), model(batch._replace(values=changed)))


def test_only_nsa_learns_the_task_and_it_needs_its_choice_of_blocks():
    """The suite's flags for XLA would slow training down, so it gets a process without them."""
    command, environment = [sys.executable, "-m", retrieval.__name__], os.environ | {"XLA_FLAGS": ""}
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    nsa, forced_blocks, window, chance = map(float, re.findall(r"([\d.]+)%", output))
    assert nsa > 85
    assert forced_blocks < 35
    assert abs(window - chance) < 2
