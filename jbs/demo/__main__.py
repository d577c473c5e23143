"""The command line of the demo."""

import argparse
import dataclasses
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from jbs.demo.model import Model, densified
from jbs.demo.training import Recipe, evaluate, train

SMALL = Recipe(
    Model(layers=2, width=128, heads=2, context=128, block=32, look_back=48, density=0.5, dtype=jnp.float32),
    batch=8,
    steps=300,
    learning_rate=4e-3,
)
LARGE = Recipe(
    Model(layers=4, width=1024, heads=8, context=2048, block=128, look_back=192, density=0.25, dtype=jnp.bfloat16),
    batch=8,
    steps=200,
    learning_rate=1e-3,
)
# A tenth of the text is held out, and must fill one window.
SHORTEST = 10 * (SMALL.model.context + 1)
# The large model would learn a shorter text by heart.
SHORTEST_FOR_LARGE = 300_000


def read_text(path: Path | None) -> np.ndarray:
    """The bytes to model, or exits with one line that names the problem."""
    name = repr(str(path))
    try:
        text = "\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"jbs.demo: cannot read {name}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"jbs.demo: {name} is not UTF-8 text (byte {error.start}); save it as UTF-8")
    data = np.frombuffer(text.encode(), np.uint8)
    if not text.strip():
        sys.exit(f"jbs.demo: {name} is empty")
    if len(data) < SHORTEST:
        sys.exit(f"jbs.demo: {name} is too short: it has {len(data):,} bytes, and training needs {SHORTEST:,}")
    return data


def check_backend() -> None:
    """Exits with the library's advice, and no traceback, if the backend cannot run here."""
    try:
        jbs.to_sparse(jnp.ones((16, 32)), jbs.layouts.banded((16, 32), 16, 0, 0))
    except (RuntimeError, ValueError) as error:
        sys.exit(f"jbs.demo: {error}")


def run(text: np.ndarray, steps: int | None) -> None:
    backend, device = jbs.current_backend(), jax.devices()[0]
    on_gpu = device.platform == "gpu"
    recipe = LARGE if on_gpu and len(text) >= SHORTEST_FOR_LARGE else SMALL
    recipe = dataclasses.replace(recipe, steps=steps or recipe.steps)
    model, (seen, held_out) = recipe.model, np.split(text, [len(text) - len(text) // 10])
    params = model.init(jax.random.key(0))

    print(f"backend: {backend} on {device.device_kind}")
    print(f"text: {len(seen):,} bytes to train on, {len(held_out):,} held out")
    print(
        f"model: {sum(leaf.size for leaf in jax.tree.leaves(params)):,} parameters, {model.layers} layers of "
        f"width {model.width}, context {model.context}, blocks of {model.block}"
    )
    print(f"held-out loss before: {evaluate(recipe, params, held_out):.3f} nats per byte", flush=True)
    trained, speed = train(
        recipe, params, seen, lambda step, loss: print(f"step {step:4}/{recipe.steps}  loss {loss:.3f}", flush=True)
    )
    print(f"held-out loss after: {evaluate(recipe, trained, held_out):.3f} nats per byte")
    print(f"speed: {speed:,.0f} tokens per second", flush=True)
    if on_gpu:
        baseline = dataclasses.replace(
            recipe, model=dataclasses.replace(model, dense=True), steps=min(recipe.steps, 50)
        )
        _, dense_speed = train(baseline, densified(params), seen)
        print(f"dense masked operations: {dense_speed:,.0f} tokens per second; jbs runs at {speed / dense_speed:.2f}x")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jbs.demo",
        description="Trains a byte-level language model with windowed attention and block-sparse weights.",
    )
    parser.add_argument(
        "text_file", metavar="TEXT_FILE", nargs="?", type=Path, help="UTF-8 text (default: Python's help topics)"
    )
    parser.add_argument("--steps", type=int, help="training steps, at least 2")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 2:
        parser.error("--steps must be at least 2")
    text = read_text(args.text_file)
    check_backend()
    run(text, args.steps)


if __name__ == "__main__":
    main()
