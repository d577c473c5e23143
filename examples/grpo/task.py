"""Small sums, whose replies must get to the result within a few tokens."""

import re
from typing import NamedTuple

import numpy as np

SYSTEM = "Answer briefly."


class Question(NamedTuple):
    prompt: str
    answer: str


def draw(rng: np.random.Generator) -> Question:
    a, b = rng.integers(1, 10, 2).tolist()
    return Question(f"What is {a} + {b}?", str(a + b))


def reward(question: Question, reply: str) -> float:
    """1 if the last number in the reply is the right one."""
    return float(re.findall(r"-?\d+(?:\.\d+)?", reply)[-1:] == [question.answer])
