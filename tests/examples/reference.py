"""Llama written densely in plain JAX, with no cache. The model shares no code with the example, not even loading."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

from examples.llama.pretrained import named_tensors


def inverse_frequencies(config, size):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config["rope_theta"]
    for channel in range(0, size, 2):
        frequency = theta ** (-channel / size)
        if rope.get("rope_type") == "llama3":
            original, low, high = (
                rope["original_max_position_embeddings"],
                rope["low_freq_factor"],
                rope["high_freq_factor"],
            )
            wavelength = 2 * math.pi / frequency
            if wavelength > original / low:
                frequency /= rope["factor"]
            elif wavelength > original / high:
                smooth = (original / wavelength - low) / (high - low)
                frequency = (1 - smooth) * frequency / rope["factor"] + smooth * frequency
        yield frequency


class DenseLlama:
    """Every sequence is padded to `length`, so that one program serves. Causality hides the padding."""

    def __init__(self, folder, length, dtype=np.float32):
        self.config, self.length = json.loads((folder / "config.json").read_text()), length
        self.tensors = {
            name: jnp.asarray(tensor.astype(dtype))
            for path in folder.glob("model*.safetensors")
            for name, tensor in load_file(path).items()
        }
        self.block = jax.jit(self.block)
        self.output = jax.jit(self.output)

    def norm(self, x, gain):
        return gain[None] * x / jnp.sqrt(jnp.square(x).mean(axis=1, keepdims=True) + self.config["rms_norm_eps"])

    def block(self, x, w):
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        size = self.config.get("head_dim", self.config["hidden_size"] // heads)
        angles = np.outer(np.arange(self.length), 2 * list(inverse_frequencies(self.config, size)))[None]
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)

        def project(name, count):
            y = (normed @ w[f"self_attn.{name}_proj.weight"].T).reshape(self.length, count, size)
            return y.swapaxes(0, 1).repeat(heads // count, axis=0)

        def rotate(y):
            return y * cos + jnp.concatenate([-y[..., size // 2 :], y[..., : size // 2]], axis=2) * sin

        normed = self.norm(x, w["input_layernorm.weight"])
        scores = rotate(project("q", heads)) @ rotate(project("k", kv_heads)).mT / math.sqrt(size)
        scores = jnp.where(np.tri(self.length, dtype=bool)[None], scores, -jnp.inf)
        mixed = jax.nn.softmax(scores) @ project("v", kv_heads)
        x = x + mixed.swapaxes(0, 1).reshape(self.length, -1) @ w["self_attn.o_proj.weight"].T
        normed = self.norm(x, w["post_attention_layernorm.weight"])
        gate, up = normed @ w["mlp.gate_proj.weight"].T, normed @ w["mlp.up_proj.weight"].T
        return x + (gate * jax.nn.sigmoid(gate) * up) @ w["mlp.down_proj.weight"].T

    def output(self, x, rows, gain, head):
        return self.norm(x, gain)[rows] @ head.T

    def logits_at(self, tensors, tokens, rows):
        embedding = tensors["model.embed_tokens.weight"]
        x = embedding[np.pad(tokens, (0, self.length - len(tokens)))]
        for layer in range(self.config["num_hidden_layers"]):
            prefix = f"model.layers.{layer}."
            x = self.block(x, {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
        head = embedding if self.config["tie_word_embeddings"] else tensors["lm_head.weight"]
        return self.output(x, rows, tensors["model.norm.weight"], head)

    def logits(self, tokens):
        """The logits of the token that follows `tokens`."""
        return np.asarray(self.logits_at(self.tensors, tokens, len(tokens) - 1))

    def log_probs(self, tensors, tokens, labels, temperature=1.0):
        """Of one document's labels, with 0 for a negative one."""
        labels = np.pad(labels, (0, self.length - len(labels)), constant_values=-1)
        every = jax.nn.log_softmax(self.logits_at(tensors, tokens, np.arange(self.length)) / temperature)
        return jnp.where(labels >= 0, every[np.arange(self.length), labels.clip(0)], 0)

    def greedy(self, prompt, count, stop_tokens=()):
        answer = []
        while len(answer) < count and not (answer and answer[-1] in stop_tokens):
            answer.append(int(self.logits(prompt + answer).argmax()))
        return answer


def assert_gradients_match(gradients, expected, tolerance):
    """`gradients` is stacked as the example's weights are, and `expected` has Hugging Face's names."""
    found = named_tensors(gradients)
    assert found.keys() == expected.keys()
    errors = {name: np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items()}
    assert np.max(list(errors.values())) < tolerance, max(errors.items(), key=lambda item: item[1])
