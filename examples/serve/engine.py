"""The scheduler: continuous batching, with chunked prefill and decoding in the same step."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Collection

import jax
import numpy as np

from examples.llama.model import Config, Weights, unstacked
from examples.llama.paged import Batch, empty_pools, sample, sample_in_one_call
from examples.serve.pages import PageAllocator, pages_for


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = dataclasses.field(default_factory=list)  # Includes the stop token, if one ends it.
    log_probs: list[float] = dataclasses.field(default_factory=list)  # of the answer's tokens
    done: bool = False
    pages: list[int] = dataclasses.field(default_factory=list)
    stored: int = 0  # This many tokens are in its pages, or will be put there by an older request.

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    def pending(self, most: int) -> list[int]:
        """The next tokens for the model: a chunk of the prompt, or else the token that was generated last."""
        return (self.prompt[self.stored : self.stored + most] or self.answer[-1:])[:most]


@dataclasses.dataclass
class Stats:
    steps: int = 0
    seconds: float = 0.0
    prompt_tokens: int = 0
    shared_tokens: int = 0
    new_tokens: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds if self.seconds else 0.0


class Engine:
    """Runs up to `slots` requests at once, and gives the model up to `token_budget` tokens in a step.

    A request starts only when there are pages for its longest possible answer, so one that has started always
    finishes. Requests may be submitted between any two steps. At a temperature of 0, decoding is greedy.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        slots: int,
        token_budget: int,
        pages: int,
        page_size: int,
        max_length: int,
        stop_tokens: Collection[int] = (),
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        if token_budget < slots:
            raise ValueError(f"a token budget of {token_budget} is too small to give each of {slots} slots a token")
        self.config, self.weights, self.stop_tokens = config, unstacked(weights), stop_tokens
        self.slots, self.token_budget, self.page_size = slots, token_budget, page_size
        self.temperature, self.key = temperature, jax.random.key(seed)
        self.limits = {"the model's context": config.context, "the pool": pages * page_size, "a slot": max_length}
        self.table_width = pages_for(min(self.limits.values()), page_size)
        self.allocator = PageAllocator(pages, page_size)
        self.pools = empty_pools(config, pages, page_size, weights["embedding"].dtype)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first. A request's place in this list is its slot.
        self.stats = Stats()

    def submit(self, request: Request) -> None:
        """Queues a request, or raises ValueError if it could never run."""
        if not request.prompt or request.max_new_tokens < 1:
            raise ValueError("a request needs at least one token of prompt and one of answer")
        if not 0 <= min(request.prompt) <= max(request.prompt) < self.config.vocabulary:
            raise ValueError(f"the prompt has a token outside the model's vocabulary of {self.config.vocabulary}")
        for name, limit in self.limits.items():
            if request.max_length > limit:
                raise ValueError(
                    f"{len(request.prompt)} tokens of prompt and up to {request.max_new_tokens} of answer "
                    f"can never fit in {name}, which holds {limit}"
                )
        self.waiting.append(request)

    def replace_weights(self, weights: Weights) -> None:
        """The pages of known prefixes hold the keys and values of the old weights, so they are forgotten."""
        if self.running:
            raise RuntimeError("the weights cannot change while requests are running")
        self.weights, self.allocator = unstacked(weights), PageAllocator(len(self.allocator.references), self.page_size)

    def run_model(self, batch: Batch) -> tuple[list[int], list[float]]:
        """Each slot's next token, and its log-probability."""
        run = sample if jax.default_backend() == "cpu" else sample_in_one_call
        *drawn, self.pools, self.key = run(self.config, self.weights, self.pools, batch, self.key, self.temperature)
        tokens, log_probs = jax.device_get(drawn)
        return tokens.tolist(), log_probs.tolist()

    def warm_up(self) -> None:
        """Compiles both shapes of the step. All slots are idle in these batches, so nothing is written."""
        for decode_only in (False, True):
            self.run_model(self.pack([], decode_only))

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def step(self) -> list[Request]:
        """Runs the model once. Returns the requests whose answers gained a token."""
        start = time.perf_counter()
        self.admit()
        chunks = self.schedule()
        batch = self.pack(chunks, decode_only=all(len(chunk) == 1 for _, chunk in chunks))

        advanced = []
        for (request, chunk), token, log_prob in zip(chunks, *self.run_model(batch), strict=False):
            request.stored += len(chunk)
            if request.stored < len(request.prompt):
                continue
            if math.isnan(log_prob):
                raise FloatingPointError(f"the model's logits are not finite in {self.pools[0][0].dtype}")
            request.answer.append(token)
            request.log_probs.append(log_prob)
            advanced.append(request)
            if token in self.stop_tokens or len(request.answer) == request.max_new_tokens:
                request.done = True
                self.running.remove(request)
                self.allocator.release(request.pages)
        self.stats.steps += 1
        self.stats.new_tokens += len(advanced)
        self.stats.seconds += time.perf_counter() - start
        return advanced

    def admit(self) -> None:
        """Starts waiting requests in order, so that short ones cannot keep a long one waiting for ever."""
        while self.waiting and len(self.running) < self.slots:
            request = self.waiting[0]
            allocation = self.allocator.allocate(request.prompt, request.max_length)
            if allocation is None:
                break
            request.pages, request.stored = allocation
            self.running.append(self.waiting.popleft())
            self.stats.prompt_tokens += len(request.prompt)
            self.stats.shared_tokens += request.stored

    def schedule(self) -> list[tuple[Request, list[int]]]:
        """Spends the token budget on the running requests, oldest first.

        That order does two things. Prompts are completed in order, so the requests that are decoding come first and
        never stall. And a request gets rows only once all older prompts are in this step or an earlier one. Each
        layer appends before it attends, so shared pages are always filled by the time they are read.
        """
        chunks, budget = [], self.token_budget
        for request in self.running:
            if chunk := request.pending(budget):
                chunks.append((request, chunk))
                budget -= len(chunk)
        return chunks

    def pack(self, chunks: list[tuple[Request, list[int]]], decode_only: bool) -> Batch:
        """Pads the chunks to one of two shapes: a row for each slot, or the whole token budget."""
        tokens, positions = np.zeros((2, self.slots if decode_only else self.token_budget), np.int32)
        page_table = np.zeros((self.slots, self.table_width), np.int32)
        kv_lengths = np.zeros(self.slots, np.int32)
        q_starts = np.zeros(self.slots + 1, np.int32)
        for slot, (request, chunk) in enumerate(chunks):
            start, stop = q_starts[slot], q_starts[slot] + len(chunk)
            tokens[start:stop] = chunk
            positions[start:stop] = request.stored + np.arange(len(chunk))
            page_table[slot, : len(request.pages)] = request.pages
            kv_lengths[slot] = request.stored + len(chunk)
            q_starts[slot + 1 :] = stop  # The slots that stay idle own no rows.
        return Batch(tokens, positions, page_table, kv_lengths, None if decode_only else q_starts)
