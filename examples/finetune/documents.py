"""Reads files of text or of JSON records as documents: runs of tokens that attend only to each other."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from examples.llama.chat import Chat, Message
from examples.llama.packed import NO_LABEL

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
REPLY_FIELDS = ("reply", "completion", "response")
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined have a byte order mark each.


class Document(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray  # the next token, or NO_LABEL within a prompt


class Source(NamedTuple):
    place: str  # for errors
    content: str | list[Message]


def read_sources(path: Path) -> list[Source]:
    """Raises ValueError with the place and the cause, unless the whole file can be used. It needs no model."""
    text = read_text(path)
    if path.suffix.lower() not in JSON_SUFFIXES and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return [Source(str(path), text.rstrip())]
    sources = []
    for place, record in records(path, text):
        with located(place):
            sources.append(Source(place, content_of(record)))
    if not sources:
        raise ValueError(f"{path} has no records")
    return sources


def tokenize(sources: list[Source], chat: Chat, longest: int) -> list[Document]:
    documents = []
    for place, content in sources:
        with located(place):
            if isinstance(content, str):
                documents += from_text(content, chat, longest)
            else:
                documents += from_conversation(content, chat, longest)
    return documents


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_text(path: Path) -> str:
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table; save it as JSON Lines, with the fields 'prompt' and 'reply'")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value and its place. A record may span lines, and an array stands for its entries."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg.removesuffix(' at')} {where})") from None
        if isinstance(value, list):
            yield from ((f"{path}, entry {n} of the array at line {line}", x) for n, x in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def content_of(record: Any) -> str | list[Message]:
    if not isinstance(record, dict):
        raise ValueError("a record must be a JSON object")
    record = {name: value for name, value in record.items() if value is not None}
    replies = [name for name in REPLY_FIELDS if name in record]
    if "messages" in record:
        return messages_of(record)
    if "prompt" in record and len(replies) == 1:
        roles = {"system": "system"} if record.get("system") else {}
        roles |= {"prompt": "user", replies[0]: "assistant"}
        return [{"role": role, "content": text_of(record, name)} for name, role in roles.items()]
    if "text" in record and "prompt" not in record and not replies:
        return text_of(record, "text")
    raise ValueError(
        f"a record needs 'prompt' and one of {list(REPLY_FIELDS)}, or 'messages', or 'text', but has {list(record)}"
    )


def text_of(record: dict[str, Any], name: str) -> str:
    if not isinstance(text := record.get(name), str) or not text.strip():
        raise ValueError(f"{name!r} must be a string that is not empty, but is {json.dumps(text)[:40]}")
    return text


def messages_of(record: dict[str, Any]) -> list[Message]:
    given = record["messages"]
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise ValueError("'messages' must be a list of objects, each with a 'role' and a 'content'")
    messages = [{name: text_of(message, name) for name in ("role", "content")} for message in given]
    if unknown := {message["role"] for message in messages} - {"system", "user", "assistant"}:
        raise ValueError(f"a role must be 'system', 'user' or 'assistant', but is {min(unknown)!r}")
    if all(message["role"] != "assistant" for message in messages[1:]):
        raise ValueError("the conversation has no reply from the 'assistant'")
    return messages


def from_conversation(messages: list[Message], chat: Chat, longest: int) -> list[Document]:
    """Only the assistant's messages have labels, each after the very tokens that would ask a server for it."""
    rows: list[tuple[list[int], list[int]]] = []
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            prompt = chat.encode_prompt(messages[:index])
            reply = chat.encode_text(message["content"], is_start=False) + chat.end_of_text
            # A prompt usually goes on from the last reply, and then takes over its row.
            labels = rows.pop()[1] if rows and prompt[: len(rows[-1][0])] == rows[-1][0] else []
            rows.append((prompt + reply, labels + [NO_LABEL] * (len(prompt) - len(labels)) + reply))
    if (length := max(len(tokens) for tokens, _ in rows) - 1) > longest:
        raise ValueError(
            f"the conversation has {length:,} tokens, but --batch-tokens and the model's context allow {longest:,}"
        )
    return [Document(np.array(tokens[:-1], np.int32), np.array(labels[1:], np.int32)) for tokens, labels in rows]


def from_text(text: str, chat: Chat, longest: int) -> list[Document]:
    """Pieces of a text, in which every token but the first is a label once."""
    row = np.array(chat.encode_text(text) + chat.end_of_text, np.int32)
    return [Document(row[:-1][at : at + longest], row[1:][at : at + longest]) for at in range(0, len(row) - 1, longest)]
