"""Fine-tunes a Llama-style model on text, or on prompts and replies. The same command resumes a run that stopped."""

import argparse
import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from examples.command_line import announce, dtype_of, non_negative, one_line_errors, parser_for, positive, say
from examples.finetune.checkpoints import Checkpoints, fingerprint
from examples.finetune.documents import Document, read_sources, tokenize
from examples.finetune.packing import pack, plan_epoch
from examples.llama import packed
from examples.llama.chat import Chat
from examples.llama.optimizer import State, Trainer
from examples.llama.pretrained import locate, read_config, read_weights, write_model


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = parser_for("examples.finetune", __doc__, ("float32", "bfloat16"))
    add = parser.add_argument
    add("files", nargs="+", type=Path, help='UTF-8 text, or JSON Lines such as {"prompt": "...", "reply": "..."}')
    add("--out", type=Path, default=Path("finetuned"), help="the folder for the new model (default: %(default)s)")
    add("--epochs", type=positive, default=3, help="the passes over the data (default: %(default)s)")
    add("--steps", type=positive, help="stop after this step, even if the epochs are not over")
    add("--batch-tokens", type=positive, default=2048, help="the tokens in one step (default: %(default)s)")
    add("--learning-rate", type=non_negative, default=1e-4, help="Adam's (default: %(default)s)")
    add("--save-every", type=non_negative, default=300, help="the seconds between checkpoints (default: %(default)s)")
    return parser.parse_intermixed_args(argv)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lists Ctrl-C and SIGTERM, so that the step in flight can end and be saved. A second one stops the program."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        tqdm.write("Stopping after this step.")

    handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(
    args: argparse.Namespace, trainer: Trainer, state: State, batches: list[list[Document]], checkpoints: Checkpoints
) -> State:
    """Runs the steps after the checkpoint's."""
    first, saved_at, losses = checkpoints.step, time.monotonic(), []
    with deferred_signals() as signals, tqdm(initial=first, total=len(batches), unit="step") as bar:
        for step, documents in enumerate(batches[first:], first + 1):
            state, loss, _ = trainer.step(state, pack(documents, args.batch_tokens))
            losses.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            is_stopping = bool(signals)
            if is_stopping or step == len(batches) or time.monotonic() - saved_at >= args.save_every:
                checkpoints.save(step, state)
                saved_at = time.monotonic()
            if is_stopping:
                bar.close()
                say(f"Stopped at step {step}. The same command goes on from there.")
                raise SystemExit(128 + signals[0])
    say(f"The loss was {losses[0]:.3f} in step {first + 1}, and {losses[-1]:.3f} in step {len(batches)}.")
    return state


def finetune(args: argparse.Namespace) -> None:
    sources = [source for file in args.files for source in read_sources(file)]
    folder, dtype = locate(args.model), dtype_of(args)
    config, chat = read_config(folder), Chat(folder)
    documents = tokenize(sources, chat, min(args.batch_tokens, config.context))
    lengths, rng = [len(document.tokens) for document in documents], np.random.default_rng(args.seed)
    plan: list[list[int]] = []
    for _ in range(args.epochs):
        if args.steps is None or len(plan) < args.steps:
            plan += plan_epoch(lengths, args.batch_tokens, rng)
    batches = [[documents[index] for index in batch] for batch in plan[: args.steps]]

    trainer = Trainer(lambda weights, batch: (packed.loss(config, weights, batch, dtype), None), args.learning_rate)
    settings = {"the data": fingerprint(documents), "--batch-tokens": args.batch_tokens, "--seed": args.seed}
    settings["--model"] = str(folder.resolve()) if Path(args.model).is_dir() else args.model
    with contextlib.closing(Checkpoints(args.out, settings)) as checkpoints:
        announce(args)
        labels = sum(int((document.labels >= 0).sum()) for document in documents)
        say(f"{len(documents):,} documents of {sum(lengths):,} tokens, with {labels:,} labels")
        weights = read_weights(folder, config, jnp.dtype("float32"))
        if checkpoints.step:
            say(f"Resuming after step {checkpoints.step}.")
            device = weights["norm"].sharding  # It may differ from the one that saved.
            shapes = jax.eval_shape(trainer.init, weights)
            state = checkpoints.restore(jax.tree.map(lambda x: x.update(sharding=device), shapes))
        else:
            state = trainer.init(weights)
        del weights
        if checkpoints.step < len(batches):
            state = train(args, trainer, state, batches, checkpoints)
        else:
            say("No steps are left. To train on, raise --epochs or --steps.")
    write_model(args.out, state.weights, folder)
    say(f"Wrote the model to {args.out}. To try it, pass that folder to examples.serve as --model.")


def main(argv: list[str] | None = None) -> None:
    with one_line_errors("examples.finetune"):
        finetune(parse(argv))


if __name__ == "__main__":
    main()
