"""The tables of graphs."""

import itertools
from collections.abc import Iterator

from benchmarks.graphs.workloads import (
    BAGS,
    DYNAMIC,
    GRAPHS,
    IN_STEPS,
    LAYERS,
    LONG_BAGS,
    ON_CPU,
    PRODUCTS,
    SPMM,
    TRANSPOSED,
)
from benchmarks.harness.markdown import DASH, Report, against, mib, ms, table, times
from benchmarks.harness.results import JBS, Results, ratio

PEERS = {"cuSPARSE": "cuSPARSE", "JAX": "the best plain JAX"}


def products(results: Results) -> str:
    rows = []
    for work, name in itertools.product(PRODUCTS, GRAPHS):
        if ours := results.get(f"{name}, {work}"):
            speedups = (times(results.speedup(ours.work, peer)) for peer in PEERS)
            rows.append([work, name, ms(ours), *speedups, ms(results.get(ours.work, JBS, DYNAMIC))])
    peers = [f"Against {peer}" for peer in PEERS.values()]
    return table(["Work", "Matrix", "ms", *peers, "With a dynamic layout, ms"], rows)


def layers(results: Results) -> str:
    rows = []
    for work, name in itertools.product(LAYERS, GRAPHS):
        if ours := results.get(f"{name}, {work}"):
            plain = [record.temporaries for record in results.forms(ours.work, "JAX")]
            memory = mib(ours.temporaries), mib(min(plain)) if plain else DASH
            others = (ms(results.get(ours.work, JBS, form)) for form in (DYNAMIC, IN_STEPS))
            rows.append([work, name, ms(ours), times(results.speedup(ours.work, "JAX")), *others, *memory])
    forms, memory_titles = ["With a dynamic layout, ms", "In three calls, ms"], ["Temporaries, MiB", "JAX's least, MiB"]
    return table(["Layer", "Matrix", "ms", "Against the best plain JAX", *forms, *memory_titles], rows)


def bags(results: Results) -> str:
    found = {f"The rows of {name}": results.get(f"{name}, {SPMM}", JBS, BAGS) for name in GRAPHS}
    rows = [
        [title, ms(ours), *(times(ratio(results.fastest(ours.work, peer), ours)) for peer in PEERS)]
        for title, ours in (found | {LONG_BAGS: results.get(LONG_BAGS)}).items()
        if ours
    ]
    return table(["Bags", "ms", *(f"Against {peer}" for peer in PEERS.values())], rows)


def on_cpu(results: Results) -> str:
    rows = [
        [work, name, ms(ours, 1), times(results.speedup(ours.work, "BCOO"))]
        for work, name in itertools.product(PRODUCTS, GRAPHS)
        if (ours := results.get(f"{name}, {work}, {ON_CPU}"))
    ]
    return table(["Work", "Matrix", "ms on 2 cores", "Against BCOO"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    works = [f"{name}, {work}" for name in GRAPHS for work in (SPMM, TRANSPOSED)]
    yield "A graph, or its transpose, times 128 features", against(results, works, PEERS)
    works = [f"{name}, {work}" for name in GRAPHS for work in LAYERS]
    yield "A graph attention layer, with gradients", against(results, works, PEERS)


REPORT = Report(
    {"graph products": products, "graph layers": layers, "long bags": bags, "graphs on a CPU": on_cpu}, headlines
)
