"""Turns text and conversations into tokens, with the model's own tokenizer and chat template."""

import functools
import re
import time
import uuid
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from examples.llama.pretrained import read_json

type Message = dict[str, str]  # "role" and "content"


class Chat:
    def __init__(self, folder: Path) -> None:
        try:
            tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
            tokenizer.padding = tokenizer.truncation = None
            self.tokenizer = tokenizer.compile()
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        special = [re.escape(token.content) for token in self.tokenizer.added_tokens.values() if token.special]
        self.special_token = re.compile("|".join(special) or "(?!)")

        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self.template = read_template(folder, settings)
        # Templates use these by name. Each is saved either as a string or as a dictionary that holds one.
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(name))
        }

        stops = [self.tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            ids: Any = read_json(folder / name, optional=True).get("eos_token_id")
            stops += ids if isinstance(ids, list) else [ids]
        self.stop_tokens = {token for token in stops if token is not None}
        self.end_of_text = [token for token in stops if token is not None][:1]

    def encode(self, prompt: str, system: str | None = None) -> list[int]:
        """The tokens that ask for an answer to `prompt`."""
        turns = [("system", system), ("user", prompt)] if system else [("user", prompt)]
        return self.encode_prompt([{"role": role, "content": text} for role, text in turns])

    def encode_text(self, text: str, is_start: bool = True) -> list[int]:
        """The tokens of plain text, in which the name of a special token is only text too."""
        check_utf8(text)
        return self.tokenizer.encode(text, add_special_tokens=is_start, encode_special_tokens=True).ids

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """The tokens that ask for the next message. A base model has no template, and continues the text."""
        if self.template is None:
            return self.encode_text("\n\n".join(message["content"] for message in messages))

        # A prompt that mentions a special token must not end its own turn. Such mentions are fenced off, so that
        # they are the odd pieces of the rendered text, and those pieces are encoded as plain text.
        fence = uuid.uuid4().hex
        fenced = [
            message | {"content": self.special_token.sub(lambda match: fence + match[0] + fence, message["content"])}
            for message in messages
        ]
        text, tokens = render(self.template, fenced, self.named_tokens), []
        check_utf8(text)
        for index, piece in enumerate(text.split(fence)):
            tokens += self.tokenizer.encode(piece, add_special_tokens=False, encode_special_tokens=index % 2 == 1).ids
        return tokens


def check_utf8(text: str) -> None:
    if re.search(r"[\ud800-\udfff]", text):  # This is how Python passes on undecodable bytes.
        raise ValueError("the text is not valid UTF-8")


def read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


@functools.cache
def compile_template(template: str) -> Template:
    """A template is code that comes with the model, so it runs in a sandbox. The messages are only its data."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return sandbox.from_string(template, {"raise_exception": refuse, "strftime_now": time.strftime})


def render(template: str, messages: list[Message], named_tokens: dict[str, str]) -> str:
    try:
        return compile_template(template).render(
            named_tokens, messages=messages, add_generation_prompt=True, tools=None
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template failed: {error}") from error
