"""The tables of the benchmark of embedding bags and MX4."""

import itertools

from benchmarks.common import Record
from benchmarks.embedding.workloads import DISTRIBUTIONS, FORWARD, MX4_DTYPES, OTHERS, ROWS, STEP, WIDTH, name
from benchmarks.markdown import fastest, judged, speedup, table

TARGETS = {FORWARD: {"JAX": 1, "PyTorch, dense": 2}, STEP: {"JAX": 1.5, "PyTorch, dense": 3}}
MX4_SPEEDUP, SHARE_OF_A_COPY = 2, 0.7


class EmbeddingReport:
    def __init__(self, records: list[Record], copy_rate: float) -> None:
        self.records, self.copy_rate = records, copy_rate
        self.by_case = {(r.library, r.work): r for r in records}

    def row(self, work: str, case: str, peers: dict[str, float]) -> list[str]:
        r = self.by_case["jbs", name(work, case)]
        ratios = (speedup(r, fastest(self.records, peer, r.work), target) for peer, target in peers.items())
        memory = judged(f"{r.temporaries / 2**20:.0f}", r.temporaries < ROWS * WIDTH * 4)
        return [case, work, f"{r.seconds * 1e3:.3f}", *ratios, memory]

    def lookups(self) -> str:
        cases = itertools.product(DISTRIBUTIONS, TARGETS)
        rows = [self.row(work, case, TARGETS[work] | {"PyTorch, sparse": 0}) for case, work in cases]
        against = ["Against the best JAX", "Against PyTorch", "Against its `sparse=True`"]
        return table(["Indices", "Work", "ms", *against, "Temporaries, MiB"], rows)

    def others(self) -> str:
        rows = [self.row(work, case, {"JAX": 0}) for case, work in itertools.product(OTHERS, TARGETS)]
        return table(["Change", "Work", "ms", "Against the best JAX", "Temporaries, MiB"], rows)

    def mx4(self) -> str:
        rows = []
        for case in DISTRIBUTIONS:
            r, floats = (self.by_case[library, name(FORWARD, case)] for library in ("jbs, MX4", "jbs"))
            rows.append([f"forward, {case}", f"{r.seconds * 1e3:.3f}", f"{speedup(r, floats, MX4_SPEEDUP)} float32"])
        for work, dtype in itertools.product(("quantize", "dequantize"), MX4_DTYPES):
            r = self.by_case["jbs", name(work, dtype)]
            share = judged(f"{r.rate / self.copy_rate:.1%}", r.rate >= SHARE_OF_A_COPY * self.copy_rate)
            rows.append([f"`{work}`, {dtype}", f"{r.seconds * 1e3:.3f}", f"{share} of a copy"])
        return table(["MX4", "ms", "Speed"], rows)

    def markdown(self) -> str:
        copy = f"A device copy moves {self.copy_rate / 1e9:,.0f} GB/s."
        return "\n\n".join(["### Embedding bags", copy, self.lookups(), self.others(), self.mx4()])
