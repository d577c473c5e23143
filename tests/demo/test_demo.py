"""The demo, which trains a small language model."""

import dataclasses
import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

import jbs
from jbs.demo.__main__ import SMALL, main, read_text
from jbs.demo.model import densified

pytestmark = pytest.mark.once

PROSE = "\n".join(topics.values())[:20_000]


@pytest.mark.slow
def test_training_lowers_the_held_out_loss(tmp_path, capsys):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    main([str(tmp_path / "prose.txt"), "--steps", "20"])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", output))
    assert after < 0.75 * before
    assert f"backend: {jbs.current_backend()}" in output
    assert "tokens per second" in output


@pytest.mark.thorough
def test_the_dense_model_is_the_same_function(rng):
    model, text = SMALL.model, rng.integers(256, size=(2, SMALL.model.context + 1), dtype=np.uint8)
    params = model.init(jax.random.key(0))
    loss, gradient = jax.jit(jax.value_and_grad(model.loss))(params, text)
    reference = jax.jit(jax.value_and_grad(dataclasses.replace(model, dense=True).loss))(densified(params), text)
    np.testing.assert_allclose(loss, reference[0], rtol=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), densified(gradient), reference[1])


def test_windows_line_ends_and_byte_order_mark_change_nothing(tmp_path):
    (tmp_path / "saved.txt").write_text(PROSE, encoding="utf-8-sig", newline="\r\n")
    assert read_text(tmp_path / "saved.txt").tobytes() == PROSE.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"short", "too short: it has 5 bytes"),
        (PROSE.encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "text\n.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as error:
        main([str(path)])
    assert "\n" not in error.value.code


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "message"), [("triton", "needs a CUDA GPU"), ("cuda", "must be one of")])
def test_a_backend_that_cannot_run_gets_one_line(backend, message):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JBS_BACKEND": backend}
    done = subprocess.run([sys.executable, "-m", "jbs.demo"], env=environment, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and last.startswith("jbs.demo: ") and message in last
    assert "Traceback" not in done.stderr
