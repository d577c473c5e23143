"""Streams many answers at once without mixing them up."""

import re
import shutil
import time
from typing import TextIO

# A terminal would obey these characters instead of showing them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Transcript:
    """Writes the answers in the prompts' order. The first unfinished one streams, and the others wait their turn."""

    def __init__(self, prompts: list[str], out: TextIO) -> None:
        self.out = out
        self.unwritten = [f"[{number}] {prompt}\n" for number, prompt in enumerate(prompts, 1)]
        self.finished: set[int] = set()
        self.current = 0

    def add(self, index: int, text: str, done: bool) -> None:
        self.unwritten[index] += text
        if done:
            self.unwritten[index] += "\n\n"
            self.finished.add(index)

    def show(self, status: str) -> None:
        self.out.write(self.take())
        self.out.flush()

    def take(self) -> str:
        """Removes and returns the text whose turn has come."""
        text = ""
        while self.current < len(self.unwritten):
            text += self.unwritten[self.current]
            self.unwritten[self.current] = ""
            if self.current not in self.finished:
                break
            self.current += 1
        return text


class LiveTranscript(Transcript):
    """For a terminal. Below the transcript it redraws the newest words of every other answer, and a status line."""

    def __init__(self, prompts: list[str], out: TextIO) -> None:
        super().__init__(prompts, out)
        self.others: dict[int, str] = {}
        self.line = ""  # The transcript's last line is still growing, so it is redrawn too.
        self.height = 0
        self.drawn_at = float("-inf")

    def add(self, index: int, text: str, done: bool) -> None:
        super().add(index, text, done)
        self.others[index] = self.others.get(index, "") + text
        if done:
            del self.others[index]

    def show(self, status: str) -> None:
        busy = len(self.finished) < len(self.unwritten)
        if busy and time.monotonic() < self.drawn_at + 1 / 30:
            return
        self.drawn_at = time.monotonic()
        columns, rows = shutil.get_terminal_size()
        *complete, self.line = wrap(self.line + CONTROL.sub("", self.take()), max(columns - 1, 1))
        tails = [
            f"[{index + 1}] " + " ".join(CONTROL.sub("", text).split())[-max(columns - 8, 1) :]
            for index, text in sorted(self.others.items())
            if index != self.current
        ]
        live = [self.line, "", *tails[: max(rows - 5, 0)], status] if busy else []

        # The live lines are drawn with the terminal's wrapping off, so that each takes one row and can be erased.
        erase = f"\x1b[{self.height}F\x1b[J" if self.height else ""
        self.out.write(erase + joined(complete) + "\x1b[?7l" + joined(live) + "\x1b[?7h")
        self.out.flush()
        self.height = len(live)


def wrap(text: str, width: int) -> list[str]:
    """Breaks long lines at spaces. Unlike `textwrap`, it keeps a final space, which the next word will need."""
    lines = []
    for line in text.split("\n"):
        while len(line) > width:
            cut = line.rfind(" ", 0, width) + 1 or width
            lines.append(line[:cut])
            line = line[cut:]
        lines.append(line)
    return lines


def joined(lines: list[str]) -> str:
    return "".join(line + "\n" for line in lines)
