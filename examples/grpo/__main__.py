"""Trains a Llama-style model by GRPO to answer small sums rightly and briefly."""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from examples.command_line import announce, dtype_of, non_negative, one_line_errors, parser_for, positive, say
from examples.grpo import objective, task
from examples.llama.chat import Chat
from examples.llama.model import cast
from examples.llama.optimizer import Trainer
from examples.llama.pretrained import check_unused, locate, read_config, read_weights, write_model
from examples.serve.engine import Engine, Request
from examples.serve.pages import pages_for

PAGE_SIZE = 16


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = parser_for("examples.grpo", __doc__, ("float32", "bfloat16"))
    add = parser.add_argument
    add("--out", type=Path, help="a folder for the trained model (default: it is not kept)")
    add("--steps", type=positive, default=12, help="the rounds of rollouts and updates (default: %(default)s)")
    add("--prompts", type=positive, default=4, help="the questions in one step (default: %(default)s)")
    add("--replies", type=positive, default=8, help="the replies to each question (default: %(default)s)")
    add("--max-new-tokens", type=positive, default=12, help="the longest reply (default: %(default)s)")
    add("--temperature", type=non_negative, default=1.0, help="of the replies (default: %(default)s)")
    add("--learning-rate", type=non_negative, default=2e-5, help="Adam's (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.replies < 2 or args.temperature == 0:
        parser.error("GRPO compares different replies, so it needs at least 2 --replies and a --temperature above 0")
    return args


def roll_out(engine: Engine, prompts: list[list[int]], replies: int, max_new_tokens: int) -> list[list[Request]]:
    """A group of replies to each prompt. The engine gives a group one copy of the prompt's full pages."""
    groups = [[Request(prompt, max_new_tokens) for _ in range(replies)] for prompt in prompts]
    for request in itertools.chain(*groups):
        engine.submit(request)
    while engine.busy:
        engine.step()
    return groups


def train(args: argparse.Namespace) -> None:
    if args.out:
        check_unused(args.out)
    folder, dtype, rng = locate(args.model), dtype_of(args), np.random.default_rng(args.seed)
    config, chat = read_config(folder), Chat(folder)
    questions = [[task.draw(rng) for _ in range(args.prompts)] for _ in range(args.steps)]
    prompts = [[chat.encode(question.prompt, task.SYSTEM) for question in own] for own in questions]
    longest, slots = max(map(len, itertools.chain(*prompts))), args.prompts * args.replies
    row_size = args.prompts * longest + slots * args.max_new_tokens

    loss = functools.partial(objective.loss, config, dtype=dtype, temperature=args.temperature)
    trainer, in_dtype = Trainer(loss, args.learning_rate), jax.jit(functools.partial(cast, dtype=dtype))
    state = trainer.init(read_weights(folder, config, jnp.dtype("float32")))
    engine = Engine(
        config,
        in_dtype(state.weights),
        slots=slots,
        token_budget=slots * PAGE_SIZE // 2,
        pages=slots * pages_for(longest + args.max_new_tokens, PAGE_SIZE),
        page_size=PAGE_SIZE,
        max_length=longest + args.max_new_tokens,
        stop_tokens=chat.stop_tokens,
        temperature=args.temperature,
        seed=args.seed,
    )

    announce(args)
    say("The gap is the mean distance between the log-probabilities of the rollouts and those of the trainer.\n")
    print("step  reward      gap  a reply", flush=True)
    for step, (own_questions, own_prompts) in enumerate(zip(questions, prompts, strict=True), 1):
        groups = roll_out(engine, own_prompts, args.replies, args.max_new_tokens)
        texts = [[chat.tokenizer.decode(request.answer) for request in group] for group in groups]
        rewards = np.array(
            [[task.reward(q, text) for text in own] for q, own in zip(own_questions, texts, strict=True)]
        )
        state, _, gap = trainer.step(state, objective.pack(groups, rewards, row_size))
        engine.replace_weights(in_dtype(state.weights))
        print(f"{step:4}  {rewards.mean():6.3f}  {gap:7.1e}  {own_questions[0].prompt} {texts[0][0]!r}", flush=True)
    if args.out:
        write_model(args.out, state.weights, folder)
        say(f"Wrote the model to {args.out}.")


def main(argv: list[str] | None = None) -> None:
    with one_line_errors("examples.grpo"):
        train(parse(argv))


if __name__ == "__main__":
    main()
