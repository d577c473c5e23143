"""`python -m examples.serve`, and what it shows in a pipe and on a terminal."""

import io
import itertools
import re
import subprocess
import sys

import pytest

from examples.llama.chat import Chat
from examples.serve import display
from examples.serve.__main__ import main
from examples.serve.display import LiveTranscript, Transcript
from examples.serve.engine import Engine
from tests.examples.checkpoints import EOS
from tests.support.paths import ROOT

pytestmark = pytest.mark.once

# These give the shapes of test_engine.py, whose compiled steps are then used again.
SIZES = ["--dtype=float32", "--slots=3", "--token-budget=8", "--pages=16", "--page-size=4"]


def test_the_answers_are_those_of_the_dense_model(tiny, dense, tmp_path, capsys):
    prompts, chat = ["Hi", "Où est-ce?", "x" * 38, "Why?"], Chat(tiny)
    (tmp_path / "prompts.txt").write_text("\n\n".join(prompts[2:]) + "\n")
    options = [f"--model={tiny}", f"--file={tmp_path / 'prompts.txt'}", "--system=Be brief.", "--max-new-tokens=6"]
    main([prompts[0], *options, *SIZES, prompts[1]])
    out, err = capsys.readouterr()
    answers = [dense.greedy(chat.encode(prompt, "Be brief."), 6, {EOS}) for prompt in prompts]
    expected = ""
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True), 1):
        text = chat.tokenizer.decode(answer).rstrip("\ufffd")
        expected += f"[{number}] {prompt}\n{text}{'' if answer[-1] == EOS else ' [cut off]'}\n\n"
    assert out == expected
    assert "36 of them from shared pages" in err
    assert re.search(rf"Generated {sum(map(len, answers))} tokens .* [\d,.]+ tokens per second", err)


def test_characters_of_several_tokens_are_streamed_whole(tiny, monkeypatch, capsys):
    text, written = "é日本🙂", []
    script = iter([0, 0, *text.encode(), EOS])  # The warm-up takes two steps.
    monkeypatch.setattr(Engine, "run_model", lambda *_: ([next(script)], [0.0]))
    monkeypatch.setattr(sys.stdout, "write", written.append)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    main([f"--model={tiny}", "--file=-", "--max-new-tokens=20"])
    assert [piece for piece in written if piece] == ["[1] Hi\n", *text, "\n\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "b" * 70, "--max-new-tokens=4", *SIZES], "prompt 2: 76 tokens of prompt .* never fit in the pool"),
        (["a" * 200], "prompt 1: .* never fit in the model's context, which holds 128"),
        (["a", "b", "--token-budget=1"], "token budget of 1 is too small"),
        (["--file=no-such-file.txt"], "No such file .*no-such-file.txt"),
        (["a\udcff"], "not valid UTF-8"),
        (["--slots=0"], "must be at least 1"),
        (["--page-size=12"], "must be a power of two"),
    ],
)
def test_errors(tiny, capsys, arguments, message):
    with pytest.raises(SystemExit) as stopped:
        main([f"--model={tiny}", *arguments])
    out, err = capsys.readouterr()
    assert stopped.value.code and not out
    assert re.search(message, f"{stopped.value.code} {err}")


@pytest.mark.slow
def test_as_a_program(tiny):
    command = [sys.executable, "-m", "examples.serve", f"--model={tiny}", "--max-new-tokens=4", "Hi", "Hello"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(b"[1] Hi\n") and b"[2] Hello\n" in done.stdout
    assert b"tokens per second" in done.stderr


def test_a_pipe_gets_the_answers_in_order():
    out = io.StringIO()
    transcript = Transcript(["A?", "B?", "C?"], out)
    for index, text, done in [(0, "a1", False), (1, "b1", True), (2, "c1", False)]:
        transcript.add(index, text, done)
        transcript.show("status")
    assert out.getvalue() == "[1] A?\na1"
    transcript.add(0, " a2", True)
    transcript.show("status")
    assert out.getvalue() == "[1] A?\na1 a2\n\n[2] B?\nb1\n\n[3] C?\nc1"


def screen(output):
    """The lines that a terminal shows after that output."""
    lines = []
    for up, line in re.findall(r"\x1b\[(\d+)F\x1b\[J|(.*)\n", re.sub(r"\x1b\[\?7[lh]", "", output)):
        lines = lines[: -int(up)] if up else [*lines, line]
    return lines


def test_a_terminal_shows_every_answer_as_it_grows(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("LINES", "10")
    monkeypatch.setattr(display.time, "monotonic", itertools.count().__next__)
    out = io.StringIO()
    transcript = LiveTranscript(["A?", "B?"], out)
    transcript.add(0, "one two three four five ", False)
    transcript.add(1, "red\ngreen\x07 and blue", False)
    transcript.show("status")
    assert screen(out.getvalue()) == ["[1] A?", "one two three four ", "five ", "", "[2] een and blue", "status"]
    transcript.add(0, "six", True)
    transcript.add(1, "", True)
    transcript.show("status")
    expected = ["[1] A?", "one two three four ", "five six", "", "[2] B?", "red", "green and blue", ""]
    assert screen(out.getvalue()) == expected
