"""Answers many prompts at once with a Llama-style model, on a paged key/value cache."""

import argparse
import os
import sys
import time
from pathlib import Path

from examples.command_line import announce, dtype_of, non_negative, one_line_errors, parser_for, positive, say
from examples.llama.chat import Chat
from examples.llama.pretrained import locate, read_config, read_weights
from examples.serve.display import LiveTranscript, Transcript
from examples.serve.engine import Engine, Request
from examples.serve.pages import pages_for

SAMPLE_SYSTEM = (
    "You are a patient teacher who answers questions from curious students. Use plain words, keep to the facts "
    "that you are sure of, and answer in no more than three short sentences."
)
SAMPLE_PROMPTS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Write a Python function that adds two numbers.",
    "My basil stands on a dark shelf, and I water it twice a day. Its leaves are turning yellow. What should I do?",
    "Name three planets.",
    "What does a compiler do?",
    "Rewrite this more politely: Send me the report now, because I have been waiting for it since Monday.",
    "Who wrote Romeo and Juliet?",
    "How do bees make honey?",
    "Give me one tip for sleeping well before an important exam.",
]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = parser_for("examples.serve", __doc__, ("float32", "bfloat16", "float16"))
    add = parser.add_argument
    add("prompts", nargs="*", help="the prompts to answer (default: some samples, with a system prompt)")
    add("--file", help="a file of further prompts, one to a line, or - for standard input")
    add("--system", help="the system prompt, which all prompts share (default: the model's own)")
    add("--max-new-tokens", type=positive, default=128, help="the longest answer (default: %(default)s)")
    add("--temperature", type=non_negative, default=0.0, help="(default: 0, which takes the likeliest token)")
    add("--slots", type=positive, default=8, help="the most prompts to answer at once (default: %(default)s)")
    add("--token-budget", type=positive, default=128, help="the most tokens in one step (default: %(default)s)")
    add("--pages", type=positive, help="the pages in each layer's pool (default: enough for every slot)")
    add("--page-size", type=positive, default=16, help="the tokens in a page, a power of two (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)
    if args.page_size.bit_count() != 1:
        parser.error(f"argument --page-size: must be a power of two, got {args.page_size}")
    if not args.prompts and args.file is None:
        args.prompts, args.system = SAMPLE_PROMPTS, SAMPLE_SYSTEM if args.system is None else args.system
    return args


def read_prompts(file: str) -> list[str]:
    text = sys.stdin.read() if file == "-" else Path(file).read_text(encoding="utf-8-sig")
    return [line for line in text.split("\n") if line.strip()]


def serve(args: argparse.Namespace) -> None:
    prompts = args.prompts + (read_prompts(args.file) if args.file else [])
    if not prompts:
        raise ValueError(f"there are no prompts in {args.file!r}")
    folder = locate(args.model)
    config, chat = read_config(folder), Chat(folder)
    requests = [Request(chat.encode(prompt, args.system), args.max_new_tokens) for prompt in prompts]
    longest = sorted(min(request.max_length, config.context) for request in requests)[-args.slots :]
    engine = Engine(
        config,
        read_weights(folder, config, dtype_of(args)),
        slots=len(longest),
        token_budget=args.token_budget,
        pages=args.pages or sum(pages_for(length, args.page_size) for length in longest),
        page_size=args.page_size,
        max_length=max(longest),
        stop_tokens=chat.stop_tokens,
        temperature=args.temperature,
        seed=args.seed,
    )
    for number, request in enumerate(requests, 1):
        try:
            engine.submit(request)
        except ValueError as error:
            raise ValueError(f"prompt {number}: {error}") from None

    announce(args)
    start = time.perf_counter()
    engine.warm_up()
    say(f"Compiled in {time.perf_counter() - start:.1f} s.\n")
    stream(engine, chat, prompts, requests)
    stats = engine.stats
    say(
        f"Read {stats.prompt_tokens:,} tokens of prompts, {stats.shared_tokens:,} of them from shared pages.\n"
        f"Generated {stats.new_tokens:,} tokens in {stats.steps:,} steps and {stats.seconds:.2f} s: "
        f"{stats.tokens_per_second:,.1f} tokens per second, counting prefill but not compilation."
    )


def stream(engine: Engine, chat: Chat, prompts: list[str], requests: list[Request]) -> None:
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    transcript = (LiveTranscript if is_terminal else Transcript)(prompts, sys.stdout)
    indices = {request: index for index, request in enumerate(requests)}
    # A character may span several tokens, so each answer has a decoder that holds back an incomplete one.
    decoders = {request: chat.tokenizer.decode_stream(skip_special_tokens=True) for request in requests}
    while engine.busy:
        for request in engine.step():
            token = request.answer[-1]
            text = "" if token in chat.stop_tokens else decoders[request].step(token) or ""
            if request.done and token not in chat.stop_tokens:
                text += " [cut off]"
            transcript.add(indices[request], text, request.done)
        transcript.show(
            f"{len(engine.running)} running, {len(engine.waiting)} waiting, {len(engine.allocator.free)} pages free, "
            f"{engine.stats.tokens_per_second:,.1f} tokens per second"
        )


def main(argv: list[str] | None = None) -> None:
    with one_line_errors("examples.serve"):
        serve(parse(argv))


if __name__ == "__main__":
    main()
