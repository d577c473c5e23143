"""What the command lines of `serve`, `finetune` and `grpo` share."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jbs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^32 - 1, got {text}")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and at least 0, got {text}")
    return float(text)


def parser_for(program: str, description: str | None, dtypes: tuple[str, ...]) -> argparse.ArgumentParser:
    """A parser with the options that choose the model, its precision and the random seed."""
    parser = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    add = parser.add_argument
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--dtype", choices=dtypes, help="the dtype to compute in (default: float32 on a CPU, else bfloat16)")
    add("--seed", type=seed, default=1, help="the random seed (default: %(default)s)")
    return parser


def dtype_of(args: argparse.Namespace) -> jnp.dtype:
    return jnp.dtype(args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))


def say(text: str) -> None:
    print(text, file=sys.stderr)


def announce(args: argparse.Namespace) -> None:
    say(f"{args.model} in {dtype_of(args)}, with the {jbs.current_backend()} backend on {jax.devices()[0].device_kind}")


@contextlib.contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """Ends the program with the cause of an error in its input, and no traceback."""
    try:
        yield
    except BrokenPipeError:  # The reader, such as `head`, has gone. Python's last flush must not fail in turn.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"{program}: {error}")
