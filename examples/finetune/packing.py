"""Packs documents into batches that all have one shape, so that the training step compiles once."""

import bisect

import numpy as np

from examples.finetune.documents import Document
from examples.llama.packed import Batch, append, empty_batch


def plan_epoch(lengths: list[int], batch_tokens: int, rng: np.random.Generator) -> list[list[int]]:
    """The documents of each batch. In a random order, each goes whole into the fullest batch that has room."""
    batches: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, batch), sorted
    for document in rng.permutation(len(lengths)).tolist():
        at = bisect.bisect_left(rooms, (lengths[document], 0))
        if at == len(rooms):
            rooms.append((batch_tokens, len(batches)))
            batches.append([])
        free, batch = rooms.pop(at)
        batches[batch].append(document)
        bisect.insort(rooms, (free - lengths[document], batch))
    return [batches[index] for index in rng.permutation(len(batches))]


def pack(documents: list[Document], batch_tokens: int) -> Batch:
    batch, at = empty_batch(batch_tokens), 0
    for tokens, labels in documents:
        at = append(batch, at, tokens, labels)
    return batch
