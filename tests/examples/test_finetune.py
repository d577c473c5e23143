"""The packed model's loss is that of a dense model on each document, and a run that stops resumes exactly."""

import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from examples.finetune.__main__ import main
from examples.finetune.documents import Source, content_of, tokenize
from examples.finetune.packing import pack
from examples.llama import packed
from examples.llama.chat import Chat
from examples.llama.optimizer import Trainer
from examples.llama.pretrained import read_config, read_weights
from examples.serve.__main__ import main as serve
from tests.examples.checkpoints import save_model
from tests.examples.reference import DenseLlama, assert_gradients_match

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("default_promotion")]

RECORDS = [
    {"prompt": "Name a river.", "reply": "The Rhine."},
    {"text": "Water boils at 100 degrees."},
    {"prompt": "2 + 2?", "reply": "Four."},
]


def check_against_dense(folder, dtype, tolerance):
    config, chat = read_config(folder), Chat(folder)
    documents = tokenize([Source("", content_of(record)) for record in RECORDS], chat, 64)
    step = jax.jit(jax.value_and_grad(lambda *args: packed.loss(config, *args, jnp.dtype(dtype))))
    with jax.default_matmul_precision("highest" if dtype == "float32" else None):
        loss, gradients = step(read_weights(folder, config, jnp.dtype("float32")), pack(documents, 128))
    with jax.enable_x64():
        dense = DenseLlama(folder, max(len(x.tokens) for x in documents), np.float64)
        count = sum((x.labels >= 0).sum() for x in documents)
        mean = jax.value_and_grad(lambda tensors: -sum(dense.log_probs(tensors, *x).sum() for x in documents) / count)
        expected_loss, expected = jax.device_get(mean(dense.tensors))
    np.testing.assert_allclose(float(loss), expected_loss, rtol=tolerance / 10)
    assert_gradients_match(gradients, expected, tolerance)


@pytest.mark.quick(tied=True, dtype="float32")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_loss_and_gradients(tmp_path, tied, dtype, tolerance):
    check_against_dense(save_model(tmp_path, tie_word_embeddings=tied), dtype, tolerance)


@pytest.mark.slow
def test_loss_and_gradients_of_smollm2(smollm2):
    check_against_dense(smollm2, "float32", 1e-3)


@pytest.fixture
def finetune(tiny, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))

    def finetune(out, *options):
        main([str(data), f"--model={tiny}", f"--out={tmp_path / out}", "--batch-tokens=64", *options])
        return load_file(tmp_path / out / "model.safetensors")

    return finetune


@pytest.mark.slow
def test_the_model_learns_the_replies_and_can_be_served(finetune, tmp_path, capsys):
    finetune("tuned", "--epochs=40", "--learning-rate=5e-3")
    assert "80/80" in capsys.readouterr().err
    serve([f"--model={tmp_path / 'tuned'}", "--max-new-tokens=20", "Name a river.", "2 + 2?"])
    assert capsys.readouterr().out == "[1] Name a river.\nThe Rhine.\n\n[2] 2 + 2?\nFour.\n\n"


@pytest.mark.thorough
def test_a_run_that_is_interrupted_resumes_exactly(finetune, monkeypatch, capsys):
    trainers, step, steps = {}, Trainer.step, iter(range(1, 100))

    def interrupted_step(self, state, batch):
        if next(steps) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainers.setdefault("compiled", self), state, batch)

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    with pytest.raises(SystemExit, match="130"):
        finetune("stopped", "--epochs=2")
    resumed = finetune("stopped", "--epochs=3")
    assert "Resuming after step 3." in capsys.readouterr().err and next(steps) == 7
    np.testing.assert_equal(resumed, finetune("whole", "--epochs=3"))
    np.testing.assert_equal(resumed, finetune("stopped", "--epochs=1"))
    with pytest.raises(SystemExit, match="had other values of --seed; choose another --out"):
        finetune("stopped", "--seed=2")


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named(finetune, tmp_path):
    finetune("tuned", "--steps=1")
    for path in (tmp_path / "tuned/checkpoints/1/state").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(SystemExit, match=r"cannot read the checkpoint .*checkpoints/1: [^\n]+$"):
        finetune("tuned")


@pytest.mark.slow
def test_a_run_that_diverges_keeps_its_last_finite_checkpoint(finetune, tmp_path):
    with pytest.raises(SystemExit, match="not finite; try a lower --learning-rate"):
        finetune("tuned", "--learning-rate=1e38", "--save-every=0")
    assert all(np.isfinite(x).all() for x in finetune("tuned", "--steps=1").values())


def test_a_folder_that_holds_something_else_is_not_overwritten(finetune, tiny):
    with pytest.raises(SystemExit, match="already exists and is not an empty folder"):
        finetune(tiny)
    assert not (tiny / "checkpoints").exists()


def test_a_bad_file_is_named_before_the_model_is_looked_for(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^examples.finetune: cannot read .*missing.txt: No such file or directory$"):
        main([str(tmp_path / "missing.txt"), "--model=/no/such/model"])
    assert capsys.readouterr() == ("", "")
