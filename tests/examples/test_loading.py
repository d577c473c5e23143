"""The example's reading of checkpoints, tokenizers and chat templates."""

import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples.llama import pretrained
from examples.llama.chat import Chat
from examples.llama.pretrained import locate, read_config, read_weights
from tests.examples.checkpoints import BOS, CONFIG, EOS, TEMPLATE, TURN, save_model, save_tokenizer, write_json

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "model_type 'qwen2', but only 'llama'"),
        ({"attention_bias": True}, "attention_bias True"),
        ({"mlp_bias": True}, "mlp_bias True"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_interleaved": True}, "rope_interleaved True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no 'original_max_position_embeddings'"),
        ({"intermediate_size": 80}, r"gate_proj.weight has shape \(96, 64\), but config.json implies \(80, 64\)"),
        ({"tie_word_embeddings": False}, "cannot read lm_head.weight"),
    ],
)
def test_configs_that_cannot_be_honoured(tmp_path, changes, message):
    write_json(save_model(tmp_path) / "config.json", CONFIG | changes)
    with pytest.raises(ValueError, match=message):
        read_weights(tmp_path, read_config(tmp_path), np.float32)


def test_weights_that_cannot_be_used(tmp_path):
    config, path = read_config(save_model(tmp_path)), tmp_path / "model.safetensors"
    save_file(load_file(path) | {"model.layers.1.self_attn.q_proj.bias": np.ones(64, np.float32)}, path)
    with pytest.raises(ValueError, match="biases are not supported"):
        read_weights(tmp_path, config, np.float32)
    for damage in (lambda: path.write_bytes(path.read_bytes()[:-100]), path.unlink):
        damage()
        with pytest.raises(ValueError, match=r"cannot read .* from .*model\.safetensors"):
            read_weights(tmp_path, config, np.float32)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for a model on the Hub, and the folder that it is downloaded to."""
    remote, local = tmp_path / "remote", tmp_path / "local"
    remote.mkdir()
    local.mkdir()

    def download(name, allow_patterns):
        if name != "someone/tiny":
            raise FileNotFoundError("no such model")
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, local)
        return str(local)

    monkeypatch.setattr(pretrained, "snapshot_download", download)
    return remote, local


def test_a_name_downloads_what_is_needed(hub):
    remote, local = hub
    save_model(remote, shards=2)
    for name in ("chat_template.jinja", "generation_config.json", "pytorch_model.bin"):
        (remote / name).touch()
    assert locate("someone/tiny") == local
    assert {path.name for path in remote.iterdir() if not (local / path.name).exists()} == {"pytorch_model.bin"}
    with pytest.raises(ValueError, match="'someone/else' is not a folder, and it could not be downloaded"):
        locate("someone/else")


def test_the_weights_of_an_unsupported_model_are_not_downloaded(hub):
    remote, local = hub
    save_model(remote, model_type="gpt2")
    with pytest.raises(ValueError, match="model_type"):
        locate("someone/tiny")
    assert not list(local.glob("*.safetensors"))


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]], ids=["string", "list"])
def test_the_chat_template(tmp_path, template):
    chat = Chat(save_tokenizer(tmp_path, template))
    assert chat.encode("hé") == [BOS, *"u:hé".encode(), TURN, *b"a:"]
    assert chat.encode("hi", "be kind") == [BOS, *b"s:be kind", TURN, *b"u:hi", TURN, *b"a:"]


def test_a_template_in_its_own_file_comes_first(tmp_path):
    template = "{% for m in messages %}\n{{ m.content }}{{ eos_token }}{% break %}\n  {% endfor %}\n"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert Chat(save_tokenizer(tmp_path)).encode("hi") == [*b"hi", EOS]


def test_a_base_model_continues_the_text(tmp_path):
    chat = Chat(save_tokenizer(tmp_path, template=None))
    assert chat.encode("a</s>") == [BOS, *b"a</s>"]
    assert chat.encode("b", "a") == [BOS, *b"a\n\nb"]


@pytest.mark.parametrize("text", ["{{ 6 * 7 }} {% if", "a<turn>b</s><s>", r"\1 %s {0}"])
def test_a_prompt_stays_text(tiny, text):
    raw = text.encode()
    assert Chat(tiny).encode(text, text) == [BOS, *b"s:", *raw, TURN, *b"u:", *raw, TURN, *b"a:"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if", "chat template failed"),
    ],
)
def test_a_template_that_fails(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        Chat(save_tokenizer(tmp_path, template)).encode("hi")


def test_stop_tokens_come_from_every_file(tmp_path):
    assert Chat(save_tokenizer(tmp_path)).stop_tokens == {EOS}
    write_json(tmp_path / "config.json", {"eos_token_id": 0})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [TURN, 7]})
    assert Chat(tmp_path).stop_tokens == {EOS, TURN, 0, 7}


def test_a_missing_or_damaged_tokenizer(tmp_path):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cannot read .*tokenizer\.json"):
            Chat(tmp_path)
        write_json(tmp_path / "tokenizer.json", {})
