"""The tables of the benchmark of logits."""

import itertools

from benchmarks.common import Record
from benchmarks.logits.workloads import FUNCTIONS, OTHERS, PASSES, ROWS, VOCABULARIES, name
from benchmarks.markdown import fastest, judged, speedup, table

SHARE_OF_A_COPY = 0.85


class LogitsReport:
    def __init__(self, records: list[Record], copy_rate: float) -> None:
        self.records, self.copy_rate = records, copy_rate

    def figures(self, work: str, rows: int, target: float, peers: list[str]) -> list[str]:
        r = fastest(self.records, "jbs", work)
        share = judged(f"{r.rate / self.copy_rate:.1%}", r.rate >= target * self.copy_rate)
        ratios = (speedup(r, fastest(self.records, peer, work), 0) for peer in peers)
        return [f"{r.seconds * 1e3:.3f}", share, *ratios, f"{r.temporaries / rows:,.0f}"]

    def targets(self) -> str:
        peers, rows = ["JAX", "JAX, log_softmax", "torch.compile"], []
        for vocabulary, step, function in itertools.product(VOCABULARIES, PASSES, FUNCTIONS):
            figures = self.figures(name(function, step, ROWS, vocabulary), ROWS, SHARE_OF_A_COPY, peers)
            rows.append([f"{vocabulary:,}", f"{function}, {step}", *figures])
        against = ["Against the best JAX", "Against `log_softmax`", "Against `torch.compile`"]
        return table(["Vocabulary", "Work", "ms", "Of a copy", *against, "Temporary bytes a row"], rows)

    def others(self) -> str:
        rows = []
        for shape, step in itertools.product(OTHERS, PASSES):
            figures = self.figures(name("both", step, *shape), shape[0], 0, ["JAX"])
            rows.append([f"{shape[0]:,} x {shape[1]:,} {shape[3]}", shape[2], step, *figures])
        header = ["Logits", "Indices", "Work", "ms", "Of a copy", "Against the best JAX", "Temporary bytes a row"]
        return table(header, rows)

    def markdown(self) -> str:
        copy = f"A device copy moves {self.copy_rate / 1e9:,.0f} GB/s."
        return "\n\n".join(["### Logits", copy, self.targets(), self.others()])
