"""Tiny models with random weights, saved as Hugging Face saves them."""

import json

import numpy as np
from safetensors.numpy import save_file

# The tokenizer has a token for each byte, whose id is that byte, and then these.
SPECIAL = ["<s>", "</s>", "<turn>"]
BOS, EOS, TURN = 256, 257, 258
CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "eos_token_id": EOS,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def write_json(path, value):
    path.write_text(json.dumps(value))


def random_tensors(config):
    rng = np.random.default_rng(0)
    width, mlp, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    shapes |= {f"model.layers.{i}.{k}": v for i in range(config["num_hidden_layers"]) for k, v in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, width)
    # The matrices are large enough for attention to be sharp, so that one wrong key changes the answer.
    return {
        f"{name}.weight": rng.normal(1, 0.2, shape) if len(shape) == 1 else rng.normal(0, 1.5 / shape[1] ** 0.5, shape)
        for name, shape in shapes.items()
    }


def save_tokenizer(folder, template=TEMPLATE):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": BOS + i, "content": token, **flags} for i, token in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def save_model(folder, shards=1, dtype=np.float32, **changes):
    config = CONFIG | changes
    write_json(folder / "config.json", config)
    tensors = {name: tensor.astype(dtype) for name, tensor in random_tensors(config).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
    else:
        files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
        write_json(folder / "model.safetensors.index.json", {"weight_map": files})
        for file in set(files.values()):
            save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    return save_tokenizer(folder)
