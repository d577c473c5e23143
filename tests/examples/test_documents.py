"""How the fine-tuning example reads and packs a user's files."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.finetune.documents import read_sources, tokenize
from examples.finetune.packing import plan_epoch
from examples.llama.chat import Chat
from tests.examples.checkpoints import BOS, EOS, TURN, save_tokenizer

pytestmark = pytest.mark.once

RECORDS = [{"prompt": "Où?", "reply": "Ici\u2028là"}, {"prompt": "<turn>", "reply": "</s>", "system": "S", "id": 2}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tiny, tmp_path):
    def read(content, name="data.jsonl", longest=64, folder=tiny):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        documents = tokenize(read_sources(tmp_path / name), Chat(folder), longest)
        return [(x.tokens.tolist(), x.labels.tolist()) for x in documents]

    return read


def document(*parts):
    """From alternating runs of tokens without and with labels."""
    tokens = [token for part in parts for token in part]
    labels = [token if index % 2 else -100 for index, part in enumerate(parts) for token in part]
    return tokens[:-1], labels[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", LINES),
        ("data.txt", LINES.rstrip()),
        ("data.jsonl", "\n" + LINES.replace("\n", "\r\n\r\n")),
        ("joined.jsonl", "\ufeff" + LINES.replace("\n", "\n\ufeff")),
        ("data.json", json.dumps(RECORDS, indent=2)),
        ("data.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("data.jsonl", LINES.replace('"reply"', '"text": null, "completion"')),
    ],
    ids=["clean", "txt", "crlf", "joined", "array", "indented", "completion"],
)
def test_only_replies_have_labels(read, name, content):
    assert read(content, name) == [
        document([BOS, *"u:Où?".encode(), TURN, *b"a:"], [*"Ici\u2028là".encode(), EOS]),
        document([BOS, *b"s:S", TURN, *b"u:<turn>", TURN, *b"a:"], [*b"</s>", EOS]),
    ]


def test_each_reply_of_a_conversation_follows_the_prompt_that_a_server_would_give(read, tmp_path):
    turns = zip(["user", "assistant"] * 2, "1234", strict=True)
    line = json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    first = [BOS, *b"u:1", TURN, *b"a:"], [*b"2", EOS]
    second = [BOS, *b"u:1", TURN, *b"a:2", TURN, *b"u:3", TURN, *b"a:"], [*b"4", EOS]
    assert read(line) == [document(*first), document(*second)]

    ending_in_eos = save_tokenizer(tmp_path, "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    assert read(line, folder=ending_in_eos) == [document([*b"1", EOS], [*b"2", EOS], [*b"3", EOS], [*b"4", EOS])]


@pytest.mark.parametrize(("name", "content"), [("a.txt", "[1] a\r\nb\r\n\r\n"), ("a.jsonl", '{"text": "[1] a\\nb"}')])
def test_text_is_cut_without_losing_a_label(read, name, content):
    assert read(content, name, longest=5) == [([BOS, *b"[1] "], [*b"[1] a"]), ([*b"a\nb"], [*b"\nb", EOS])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt is empty"),
        ("a.json", "[]", "has no records"),
        ("a.txt", "Où".encode("cp1252"), r"not UTF-8 text \(byte 1\)"),
        ("a.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "zero bytes"),
        ("a.csv", "prompt,reply\na,b\n", "is a table; save it as JSON Lines"),
        ("a.jsonl", LINES + '\n{"prompt": "a", "rep', "line 4: not valid JSON"),
        ("a.jsonl", "# exported\n" + LINES, "line 1: not valid JSON"),
        ("a.jsonl", LINES + "3", "line 3: a record must be a JSON object"),
        ("a.json", '[{"text": "a"}, {"question": "b"}]', r"entry 2 of the array .* but has \['question'\]"),
        ("a.jsonl", '{"prompt": "a", "reply": null, "text": "b"}', "line 1: a record needs 'prompt' and"),
        ("a.jsonl", '{"prompt": "a", "reply": 12}', "'reply' must be a string that is not empty, but is 12"),
        ("a.jsonl", '{"prompt": "a", "reply": "\\ud83d"}', "line 1: the text is not valid UTF-8"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no reply from the 'assistant'"),
        ("a.jsonl", '{"messages": [{"role": "gpt", "content": "a"}]}', "a role must be .* but is 'gpt'"),
        ("a.jsonl", json.dumps({"prompt": "a" * 70, "reply": "b"}), "has 77 tokens, but --batch-tokens .* allow 64"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_bad_file_gets_one_line_with_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(content, name)
    assert name in str(error.value) and "\n" not in str(error.value)


@given(st.lists(st.integers(1, 32), min_size=1, max_size=60))
def test_an_epoch_has_each_document_once(lengths):
    plan = plan_epoch(lengths, 32, np.random.default_rng(0))
    sizes = sorted(sum(lengths[index] for index in batch) for batch in plan)
    assert sorted(index for batch in plan for index in batch) == list(range(len(lengths)))
    assert sizes[-1] <= 32 and (len(sizes) == 1 or sizes[0] + sizes[1] > 32)
