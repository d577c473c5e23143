"""Reads a Llama-style model from a folder or from the Hugging Face Hub, and writes one in the same form."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from examples.llama.model import Config, Weights, layer_shapes

# The only values of these settings that model.py implements. They are also what a config means by leaving one out.
SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
}
INDEX = "model.safetensors.index.json"
SETTINGS = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
# Hugging Face's names for the weights outside the layers, and for those of a layer.
MODULES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def locate(model: str) -> Path:
    """The model's folder. A name is downloaded, its config first, so that an unsupported model fails early."""
    if Path(model).is_dir():
        return Path(model)
    read_config(download(model, ["config.json"]))
    return download(model, [*SETTINGS, INDEX, "model*.safetensors"])


def download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{model!r} is not a folder, and it could not be downloaded: {error}") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def read_config(folder: Path) -> Config:
    """Raises ValueError for any setting that the model would ignore, since it would then write wrong text."""
    raw = read_json(folder / "config.json")
    if raw.get("model_type") != "llama":
        raise ValueError(f"config.json has model_type {raw.get('model_type')!r}, but only 'llama' is supported")
    # Newer configs keep rope_theta with the other settings of RoPE, and older ones keep it at the top.
    raw |= raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    for name, value in SUPPORTED.items():
        if raw.get(name) not in (None, value):
            raise ValueError(f"config.json has {name} {raw[name]!r}, but only {value!r} is supported")
    try:
        heads = raw["num_attention_heads"]
        head_size = raw.get("head_dim") or raw["hidden_size"] // heads
        return Config(
            vocabulary=raw["vocab_size"],
            width=raw["hidden_size"],
            mlp_width=raw["intermediate_size"],
            layers=raw["num_hidden_layers"],
            heads=heads,
            kv_heads=raw.get("num_key_value_heads") or heads,
            head_size=head_size,
            context=raw.get("max_position_embeddings", 2048),
            norm_epsilon=raw.get("rms_norm_eps", 1e-6),
            rope_frequencies=tuple(rope_frequencies(raw, head_size).tolist()),
            tied=raw.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise ValueError(f"config.json has no {error}") from None


def rope_frequencies(raw: dict[str, Any], head_size: int) -> np.ndarray:
    frequencies = raw.get("rope_theta", 10_000.0) ** -(np.arange(0, head_size, 2) / head_size)
    kind = raw.get("rope_type", raw.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"config.json has rope_type {kind!r}, but only 'default' and 'llama3' are supported")
    # Llama 3 slows the channels that turn few times in the original context, and blends those in between.
    turns = frequencies * raw["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [raw["low_freq_factor"], raw["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / raw["factor"])


def read_weights(folder: Path, config: Config, dtype: jnp.dtype) -> Weights:
    shards = read_json(folder / INDEX, optional=True).get("weight_map", {})

    def read(module: str, *shape: int) -> np.ndarray:
        name = f"{module}.weight"
        path = folder / shards.get(name, "model.safetensors")
        try:
            with safe_open(path, "numpy") as file:
                if f"{module}.bias" in {*shards, *file.keys()}:
                    raise ValueError(f"the checkpoint has {module}.bias, but biases are not supported")
                tensor = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"cannot read {name} from {path}: {error}") from error
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor.astype(dtype, copy=False)

    def stack(name: str, shape: tuple[int, ...]) -> jax.Array:
        modules = (f"model.layers.{index}.{LAYER_MODULES[name]}" for index in range(config.layers))
        return jnp.asarray(np.stack([read(module, *shape) for module in modules]))

    table = config.vocabulary, config.width
    shapes = {"embedding": table, "norm": (config.width,)} | ({} if config.tied else {"head": table})
    weights: Weights = {name: jnp.asarray(read(MODULES[name], *shape)) for name, shape in shapes.items()}
    return weights | {"layers": {name: stack(name, shape) for name, shape in layer_shapes(config).items()}}


def check_unused(folder: Path) -> None:
    """Raises ValueError if writing a model to `folder` could overwrite something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists and is not an empty folder; choose another --out")


def named_tensors(weights: Weights) -> dict[str, np.ndarray]:
    weights = jax.device_get(weights)
    tensors = {f"{module}.weight": weights[name] for name, module in MODULES.items() if name in weights}
    for name, stacked in weights["layers"].items():
        tensors |= {f"model.layers.{index}.{LAYER_MODULES[name]}.weight": x for index, x in enumerate(stacked)}
    return tensors


def write_model(folder: Path, weights: Weights, source: Path) -> None:
    """Writes the weights as they are, beside copies of the settings and the tokenizer of the model in `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in SETTINGS for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    save_file(named_tensors(weights), folder / "model.safetensors", {"format": "pt"})
