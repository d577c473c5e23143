"""The tables of whole language models."""

from collections.abc import Iterator

from benchmarks.harness.markdown import DASH, Report, against, gib, ms, table, times
from benchmarks.harness.results import JBS, Record, Results, ratio
from benchmarks.llm import workloads
from benchmarks.llm.workloads import (
    DECODING,
    DENSE_MASK,
    LLAMA,
    LONGEST,
    MOE,
    PADDED,
    PADDED_CACHE,
    PADDED_EXPERTS,
)


def _against_it(results: Results, record: Record) -> str:
    return DASH if record.library == JBS else times(ratio(record, results.get(record.work)))


def _training(results: Results, name: str) -> str:
    rows = [
        [layers.capitalize(), library, ms(r, 0), _against_it(results, r), gib(r.peak)]
        for layers, libraries in workloads.TRAINERS[name].items()
        for library in libraries
        if (r := results.records.get(workloads.label_of(name, layers, library).key))
    ]
    return table(["Layers", "Model on", "ms a step", "Speed of jbs against it", "Peak memory, GiB"], rows)


def _longer(results: Results) -> float | None:
    ours, theirs = results.get(LONGEST), results.get(LONGEST, DENSE_MASK)
    return ours.amount / theirs.amount if ours and theirs else None


def longest(results: Results) -> str:
    records = [r for library in (JBS, DENSE_MASK) for r in results.forms(LONGEST, library)]
    rows = [
        [r.library, f"{r.amount:,}", times(None if r.library == JBS else _longer(results)), gib(r.peak)]
        for r in records
    ]
    return table(["Model on", "Tokens", "jbs fits", "Peak memory, GiB"], rows)


def decoding(results: Results) -> str:
    records = [r for library in (JBS, PADDED_CACHE) for r in results.forms(DECODING, library)]
    rows = [
        [", ".join(filter(None, r[1:3])), ms(r, 2), _against_it(results, r), gib(r.amount), gib(r.peak)]
        for r in records
    ]
    return table(["Model on", "ms a step", "Speed of jbs against it", "Cache, GiB", "Peak memory, GiB"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    llama, moe = ([workloads.label_of(name, x).work for x in workloads.LAYERS] for name in (LLAMA, MOE))
    peers = {x: x for x in (PADDED, DENSE_MASK, PADDED_EXPERTS)}
    yield "Training a 1B Llama on 32,768 tokens of packed documents", against(results, llama, peers)
    yield "Training four layers of Qwen3-30B-A3B on them", against(results, moe, peers)
    if speed := against(results, [DECODING], {PADDED_CACHE: PADDED_CACHE}):
        share = results.get(DECODING).amount / results.fastest(DECODING, PADDED_CACHE).amount
        yield "Decoding 128 sequences with that Llama", f"{speed}, in {share:.0%} of its memory"


REPORT = Report(
    {
        "Llama training": lambda results: _training(results, LLAMA),
        "MoE training": lambda results: _training(results, MOE),
        "longest batch": longest,
        "Llama decoding": decoding,
    },
    headlines,
)
