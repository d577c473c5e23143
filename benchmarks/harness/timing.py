"""The timers. They take a call that has run once already, and so is compiled."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.harness import channel
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import Record

Call = Callable[[], Any]
Wait = Callable[[Any], Any]  # blocks until a call's result is ready

BATCH_SECONDS = sized(0.03, 0)
_SLOW_CALL = 0.01  # seconds
_LONG_CALL = 3  # seconds
_TRIES = sized(3, 1)
_ROUNDS = sized(17, 1)


class Contender(NamedTuple):
    """A call whose result has been checked, and that is yet to be timed."""

    label: Record
    batch: Callable[[int], float]  # the time of one call, among that many in a row


def batch(call: Call, wait: Wait, calls: int = 1) -> float:
    """The time of one call, among that many in a row."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / calls


def _calls_for(seconds: float) -> int:
    return max(2, min(200, round(BATCH_SECONDS / seconds)))


def record_in_turns(
    contenders: Sequence[Contender], rounds: int = _ROUNDS, tolerance: float = channel.TOLERANCE
) -> None:
    """Records the median of each one's batches, over rounds in which they take turns in a shuffled order.

    A GPU slows down by several percent as it warms up. This way that costs all the contenders the same.
    """
    shuffler, seconds = random.Random(0), [[] for _ in contenders]
    with channel.alone():
        calls = [_calls_for(min(x.batch(2), x.batch(2))) for x in contenders]
        for _ in range(1 + rounds):  # The first round is a warm-up.
            for index in shuffler.sample(range(len(contenders)), len(contenders)):
                seconds[index].append(contenders[index].batch(calls[index]))
    for contender, own in zip(contenders, seconds, strict=True):
        channel.attempt(contender.label._replace(seconds=statistics.median(own[1:]), in_turns=True), dict, tolerance)


def record_long_calls(contenders: Sequence[Contender], tolerance: float) -> None:
    """As `record_in_turns`, for calls that take most of a second. Each has three turns, or one if it takes several."""
    seconds = [[] for _ in contenders]
    with channel.alone():
        for _ in range(_TRIES):
            for contender, own in zip(contenders, seconds, strict=True):
                if not own or own[0] < _LONG_CALL:
                    own.append(contender.batch(1))
    for contender, own in zip(contenders, seconds, strict=True):
        channel.attempt(contender.label._replace(seconds=statistics.median(own), in_turns=True), dict, tolerance)


def median_seconds(call: Call, wait: Wait, batches: int = 7) -> float:
    """The median time of a call over batches of about 30 ms, after a warm-up.

    A suspended worker may have left kernels in the GPU's queue. They would make the batches disagree with each
    other, or with the warm-up. In its first second, a measurement that shows this is therefore made again.
    """
    with channel.alone():
        start = time.perf_counter()
        for _ in range(_TRIES):
            calls = _calls_for(min(batch(call, wait, 2) for _ in range(batches // 2)))
            batch(call, wait, calls)  # lets the memory pool grow to hold a batch's results
            seconds = [batch(call, wait, calls) for _ in range(batches)]
            median = statistics.median(seconds)
            is_steady = median <= 1.15 * min(seconds) and _calls_for(median) <= 2 * calls
            if is_steady or time.perf_counter() - start > 1:
                break
    return median


def frugal_seconds(call: Call, wait: Wait) -> float:
    """As `median_seconds`, but a call that takes over 10 ms is timed only three times."""
    with channel.alone():
        batch(call, wait)
        if (first := batch(call, wait)) > _SLOW_CALL:
            median = statistics.median([first, batch(call, wait), batch(call, wait)])
            if median > _SLOW_CALL:
                return median
        return median_seconds(call, wait)
