"""The example that trains with data, sequence and expert axes together."""

import jax
import numpy as np
import pytest
from flax import nnx

from examples import sharded_training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]


@pytest.mark.parametrize("shape", [(2, 2, 2), (1, 2, 4)], ids=str)
def test_it_equals_its_run_on_one_device(shape):
    if jax.device_count() < 8:
        pytest.skip("needs eight devices")
    (model, losses), (alone, expected) = (sharded_training.train(each, steps=3) for each in (shape, (1, 1, 1)))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    for ours, theirs in zip(*(jax.tree.leaves(nnx.state(each)) for each in (model, alone)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert model.layer.experts.up[...].addressable_shards[0].data.shape[0] == sharded_training.EXPERTS // shape[2]


def test_it_learns(capsys):
    sharded_training.main(["--steps", "20"])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 20 and losses[-1] < losses[0] / 4
