"""The tables of the attention benchmark."""

import itertools

from benchmarks.attention.workloads import ANY_ORDER, ERRORS, LONG, PASSES, WORKLOADS, Workload
from benchmarks.common import Record
from benchmarks.markdown import judged, speedup, table


def targets(work: Workload, name: str) -> dict[str, float]:
    """The least speed against each peer."""
    is_forward, is_sparse = name == PASSES[0], work.kind == "documents" or work.block == 128
    return {
        "cuDNN": {PASSES[0]: 1, PASSES[1]: 0.85, ANY_ORDER: 0.95}[name],
        "FlexAttention": (1.45 if is_forward else 1.3) if is_sparse else 1.05,
        "blksprs": 8 if is_forward else 6,
        "portable": 1,
    }


class AttentionReport:
    def __init__(self, records: list[Record], copy_rate: float) -> None:
        self.by_case, self.copy_rate = {(r.library, r.work): r for r in records}, copy_rate

    def workloads(self) -> str:
        rows = []
        for work, name in itertools.product(WORKLOADS, (*PASSES, ANY_ORDER)):
            if r := self.by_case.get(("jbs", f"{work.name}, {name}")):
                same = f"{work.name}, {PASSES[name != PASSES[0]]}"
                peers = [speedup(r, self.by_case.get((peer, same)), x) for peer, x in targets(work, name).items()]
                rows.append([r.work, f"{r.seconds * 1e3:.3f}", f"{r.rate / 1e12:.0f}", *peers])
        peers = ["Against cuDNN", "Against FlexAttention", "Against blksprs", "Against portable"]
        return table(["Work", "ms", "TFLOP/s", *peers], rows)

    def long_context(self) -> str:
        rows, shortest = [], self.by_case["jbs", f"long context, {LONG[0]}"]
        for length in LONG:
            r = self.by_case["jbs", f"long context, {length}"]
            growth = [x * LONG[0] / length for x in (r.seconds / shortest.seconds, r.amount / shortest.amount)]
            figures = f"{r.seconds * 1e3:.2f}", f"{r.amount / 2**30:.2f}"
            rows.append([f"{length:,}", *figures, *(judged(f"{x:.2f}x", x <= 1.2) for x in growth)])
        return table(["Tokens", "ms", "Peak memory, GiB", "Time a token", "Memory a token"], rows)

    def others(self) -> str:
        rows = []
        for name in PASSES:
            new, fixed = (self.by_case["jbs", f"{work}, {name}"].seconds for work in ("new ids", "documents"))
            change = judged(f"{new / fixed - 1:+.1%}", new <= 1.05 * fixed)
            rows.append([f"New document ids in each call, {name}", f"{new * 1e3:.3f} ms: {change}"])
        r = self.by_case["jbs", "decoding"]
        share = judged(f"{r.rate / self.copy_rate:.1%}", r.rate >= 0.7 * self.copy_rate)
        rows.append(["Decoding", f"{r.seconds * 1e3:.3f} ms: {share} of a device copy's bandwidth"])
        for name in ERRORS:
            ours, theirs = (self.by_case[library, f"error of {name}"].error for library in ("jbs", "cuDNN"))
            rows.append(
                [f"Error of {name}", f"{ours:.2e}: {judged(f'{ours / theirs:.2f}x', ours <= 1.5 * theirs)} cuDNN's"]
            )
        return table(["What", "Result"], rows)

    def markdown(self) -> str:
        return "\n\n".join(["### Attention", self.workloads(), self.long_context(), self.others()])
