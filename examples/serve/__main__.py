"""Answers many prompts at once with a Llama-style model, using greedy decoding on a paged key/value cache."""

import argparse
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import jbs
from examples.serve.chat import Chat
from examples.serve.checkpoint import locate, read_config, read_weights
from examples.serve.display import LiveTranscript, Transcript
from examples.serve.engine import Engine, Request
from examples.serve.pages import pages_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.serve", description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", help="the prompts to answer (default: some samples, with a system prompt)")
    add("--file", help="a file of further prompts, one to a line, or - for standard input")
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--system", help="the system prompt, which all prompts share (default: the model's own)")
    add("--max-new-tokens", type=positive, default=128, help="the longest answer (default: %(default)s)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: float32 on a CPU, else bfloat16)")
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
    folder, device = locate(args.model), jax.devices()[0]
    config, chat = read_config(folder), Chat(folder)
    dtype = jnp.dtype(args.dtype or ("float32" if device.platform == "cpu" else "bfloat16"))
    requests = [Request(chat.encode(prompt, args.system), args.max_new_tokens) for prompt in prompts]
    longest = sorted(min(request.max_length, config.context) for request in requests)[-args.slots :]
    engine = Engine(
        config,
        read_weights(folder, config, dtype),
        slots=len(longest),
        token_budget=args.token_budget,
        pages=args.pages or sum(pages_for(length, args.page_size) for length in longest),
        page_size=args.page_size,
        max_length=max(longest),
        stop_tokens=chat.stop_tokens,
    )
    for number, request in enumerate(requests, 1):
        try:
            engine.submit(request)
        except ValueError as error:
            raise ValueError(f"prompt {number}: {error}") from None

    print(f"{args.model} in {dtype}, with the {jbs.current_backend()} backend on {device.device_kind}", file=sys.stderr)
    start = time.perf_counter()
    engine.warm_up()
    print(f"Compiled in {time.perf_counter() - start:.1f} s.\n", file=sys.stderr)
    stream(engine, chat, prompts, requests)
    stats = engine.stats
    print(
        f"Read {stats.prompt_tokens:,} tokens of prompts, {stats.shared_tokens:,} of them from shared pages.\n"
        f"Generated {stats.new_tokens:,} tokens in {stats.steps:,} steps and {stats.seconds:.2f} s: "
        f"{stats.tokens_per_second:,.1f} tokens per second, counting prefill but not compilation.",
        file=sys.stderr,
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
    try:
        serve(parse(argv))
    except BrokenPipeError:  # The reader, such as `head`, has gone. Python's last flush must not fail in turn.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"examples.serve: {error}")


if __name__ == "__main__":
    main()
