"""The trainer's log-probabilities are those of the rollouts and of a dense model, and training raises the reward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.grpo import objective, task
from examples.grpo.__main__ import main, roll_out
from examples.llama.chat import Chat
from examples.llama.pretrained import read_config, read_weights
from examples.serve.engine import Engine
from tests.examples.reference import DenseLlama, assert_gradients_match

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("default_promotion")]

TEMPERATURE, REWARDS = 0.8, np.array([[1.0, 0.0], [0.2, 0.5]])
ADVANTAGES = [1, -1, -1, 1]


@pytest.mark.thorough
@pytest.mark.quick(model="tiny")
@pytest.mark.parametrize(("model", "tolerance"), [("tiny", 1e-4), ("smollm2", 1e-3)])
def test_log_probs_and_gradients(request, model, tolerance):
    folder, dtype = request.getfixturevalue(model), jnp.dtype("float32")
    config, chat = read_config(folder), Chat(folder)
    weights, prompts = read_weights(folder, config, dtype), [chat.encode(x, "Be brief.") for x in ("Why?", "Name one.")]
    sizes = {"slots": 3, "token_budget": 8, "pages": 16, "page_size": 4, "max_length": 64}
    with jax.default_matmul_precision("highest"):
        groups = roll_out(Engine(config, weights, **sizes, temperature=TEMPERATURE), prompts, 2, 5)
        rollouts = objective.pack(groups, REWARDS, 96)
        step = jax.value_and_grad(lambda *args: objective.loss(config, *args, dtype, TEMPERATURE), has_aux=True)
        (_, gap), gradients = jax.jit(step)(weights, rollouts)
    assert gap < tolerance

    def policy_gradient_loss(tensors):
        total = 0
        for reply, advantage in zip([*groups[0], *groups[1]], ADVANTAGES, strict=True):
            first = len(reply.prompt) - 1
            log_probs = dense.log_probs(tensors, reply.prompt + reply.answer, [-1] * first + reply.answer, TEMPERATURE)
            np.testing.assert_allclose(jax.lax.stop_gradient(log_probs)[first:][:5], reply.log_probs, atol=tolerance)
            total -= advantage * log_probs.sum() / 20
        return total

    with jax.enable_x64():
        dense = DenseLlama(folder, max(map(len, prompts)) + 5, np.float64)
        expected = jax.device_get(jax.grad(policy_gradient_loss)(dense.tensors))
    assert_gradients_match(gradients, expected, tolerance)


def rewards_and_gaps(capsys):
    return np.array([line.split()[1:3] for line in capsys.readouterr().out.splitlines()[1:]], float).T


@pytest.mark.slow
def test_the_reward_of_a_tiny_model_rises(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(task, "reward", lambda _, reply: sum(map(str.islower, reply)) / 4)
    main([f"--model={tiny}", f"--out={tmp_path}", "--max-new-tokens=4", "--steps=20", "--learning-rate=3e-3"])
    rewards, gaps = rewards_and_gaps(capsys)
    assert rewards[0] < 0.3 and rewards[-1] > 0.7 and gaps.max() < 0.05
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_the_reward_of_smollm2_rises(smollm2, capsys):
    main([f"--model={smollm2}", "--steps=8"])
    rewards, gaps = rewards_and_gaps(capsys)
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.25 and gaps.max() < 0.05


@pytest.mark.parametrize(
    ("reply", "reward"), [("4 + 8 = 12.", 1), ("12", 1), ("12 + 1", 0), ("-12", 0), ("12.5", 0), ("112", 0), ("", 0)]
)
def test_the_reward(reply, reward):
    assert task.reward(task.Question("What is 4 + 8?", "12"), reply) == reward
