"""The tables of embedding bags."""

import itertools
from collections.abc import Iterator

from benchmarks.embedding.workloads import FORWARD, MX4, STEP, USUAL, WORKLOADS
from benchmarks.harness.markdown import DASH, Report, against, mib, ms, table, times
from benchmarks.harness.results import JBS, Results, ratio

PEERS = {"JAX": "the best plain JAX", "PyTorch": "PyTorch", "PyTorch with sparse=True": "PyTorch with `sparse=True`"}


def bags(results: Results) -> str:
    rows = []
    for name, step in itertools.product(WORKLOADS, (FORWARD, STEP)):
        if ours := results.get(f"{name}, {step}"):
            speedups = (times(results.speedup(ours.work, peer)) for peer in PEERS)
            plain = [record.temporaries for record in results.forms(ours.work, "JAX")]
            rows.append([name, step, ms(ours), *speedups, mib(ours.temporaries), mib(min(plain)) if plain else DASH])
    peers = [f"Against {peer}" for peer in PEERS.values()]
    return table(["Workload", "Work", "ms", *peers, "Temporaries, MiB", "JAX's least, MiB"], rows)


def mx4(results: Results) -> str:
    found = {name: r for name in USUAL if (r := results.get(f"{name}, {FORWARD}", JBS, MX4))}
    rows = [[name, ms(r), times(ratio(results.get(r.work), r))] for name, r in found.items()]
    return table(["MX4 lookups", "ms", "Against jbs in float32"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    for title, step in {"Embedding bags of 32 rows": FORWARD, "The same, with an Adagrad step": STEP}.items():
        yield title, against(results, [f"{name}, {step}" for name in USUAL], PEERS)


REPORT = Report({"embedding": bags, "MX4 lookups": mx4}, headlines)
