"""Turns records into Markdown tables."""

from typing import Any

from benchmarks.attention.report import AttentionReport
from benchmarks.common import PATTERNS, PRODUCTS, Record
from benchmarks.embedding.report import EmbeddingReport
from benchmarks.logits.report import LogitsReport
from benchmarks.markdown import judged, speedup, table
from benchmarks.models.report import ModelsReport

SHARE_OF_CUBLAS = {128: 0.9, 64: 0.62, 32: 0.33}
PRODUCT_PEERS = {"PyTorch BSR": 1.5, "blksprs": 2, "portable": 1}
MEMORY_BOUND = ("softmax", "softmax, gradient", "to_sparse", "to_dense", "transpose")
PRODUCT_ROWS = [f"{work}{suffix}" for work in PRODUCTS for suffix in ("", ", gradients")]


class Report:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.by_case = {(r.library, r.work, r.block, r.density): r for r in records}

    def ceiling(self, work: str) -> float:
        """The better of JAX's rate and PyTorch's."""
        return max(r.rate for r in self.records if r.work == work and r.library in ("jax", "torch"))

    def speedup(self, ours: Record, peer: str, target: float) -> str:
        return speedup(ours, self.by_case.get((peer, ours.work, ours.block, ours.density)), target)

    def products(self) -> str:
        cublas, rows = self.ceiling("dense product"), []
        for work in PRODUCT_ROWS:
            for block, density in PATTERNS:
                r = self.by_case["jbs", work, block, density]
                target = 0 if work.startswith("sparse @ sparse") else SHARE_OF_CUBLAS[block]
                share = judged(f"{r.rate / cublas:.1%}", r.rate >= target * cublas)
                peers = [self.speedup(r, peer, least) for peer, least in PRODUCT_PEERS.items()]
                rows.append(
                    [work, block, f"{density:.0%}", f"{r.seconds * 1e3:.3f}", f"{r.rate / 1e12:.0f}", share, *peers]
                )
        header = ["Work", "Block", "Stored", "ms", "TFLOP/s", "Of cuBLAS", *(f"Against {x}" for x in PRODUCT_PEERS)]
        return f"### Products\n\ncuBLAS: {cublas / 1e12:.0f} TFLOP/s.\n\n{table(header, rows)}"

    def memory_bound(self) -> str:
        copy = self.ceiling("device copy")
        shares = {work: [self.by_case["jbs", work, *at].rate / copy for at in PATTERNS] for work in MEMORY_BOUND}
        rows = [[work, *(judged(f"{share:.1%}", share >= 0.75) for share in row)] for work, row in shares.items()]
        header = ["Work", *(f"{block}, {density:.0%}" for block, density in PATTERNS)]
        intro = f"Shares of a device copy's {copy / 1e9:,.0f} GB/s, by block and stored share."
        return f"### Softmax and copies\n\n{intro}\n\n{table(header, rows)}"

    def overheads(self) -> str:
        static, rebuilt = (
            self.by_case["jbs", f"sparse @ dense, {kind} layout", 128, 0.1] for kind in ("static", "rebuilt")
        )
        added = rebuilt.seconds / static.seconds - 1
        slowest = max((r for r in self.records if r.library == "jbs" and r.block), key=lambda r: r.first_call)
        rows = [
            [
                "Layout rebuilt from a mask in each call, sparse @ dense, block 128, 10%",
                f"{rebuilt.seconds * 1e3:.3f} ms against {static.seconds * 1e3:.3f} ms static: "
                + judged(f"{added:+.1%}", added < 0.1),
            ],
            [
                f"Slowest first call, compile included ({slowest.work}, block {slowest.block})",
                judged(f"{slowest.first_call:.2f} s", slowest.first_call < 3),
            ],
        ]
        return f"### Overheads\n\n{table(['What', 'Cost'], rows)}"

    def cpu(self) -> str:
        dense, rows = self.by_case["jax cpu", "dense product", 0, 0].seconds, []
        for r in (r for r in self.records if r.library == "jbs cpu" and r.block):
            ratio = dense * (2 if r.work.endswith("gradients") else 1) / r.seconds
            temporaries = judged(f"{r.temporaries / 2**20:.1f}", r.temporaries < 64 * 2**20)
            rows.append([r.work, f"{r.seconds * 1e3:.0f}", judged(f"{ratio:.2f}x", ratio >= 2), temporaries])
        header = ["Work", "ms", "Against `jnp.matmul`", "Temporaries, MiB"]
        intro = f"`jnp.matmul`: {dense * 1e3:.0f} ms, counted twice for gradients. The dense matrix is 64 MiB."
        ours, theirs = (self.by_case[library, "attention", 0, 0] for library in ("jbs cpu", "jax cpu"))
        attention = (
            f"Attention, window 256 over 8,192 tokens: {ours.seconds * 1e3:.0f} ms, "
            f"{speedup(ours, theirs, 5)} masked `jax.nn.dot_product_attention`."
        )
        return f"### The xla backend on a CPU\n\n{intro}\n\n{table(header, rows)}\n\n{attention}"

    def markdown(self, parts: list[str], versions: dict[str, Any]) -> str:
        sections = [", ".join(f"{name}: {version}" for name, version in versions.items()) + "."]
        if "attention" in parts:
            sections.append(AttentionReport(self.records, self.ceiling("device copy")).markdown())
        if "logits" in parts:
            sections.append(LogitsReport(self.records, self.ceiling("device copy")).markdown())
        if "embedding" in parts:
            sections.append(EmbeddingReport(self.records, self.ceiling("device copy")).markdown())
        if "models" in parts:
            sections.append(ModelsReport(self.records).markdown())
        if "gpu" in parts:
            sections += [self.products(), self.memory_bound(), self.overheads()]
        if "cpu" in parts:
            sections.append(self.cpu())
        return "\n\n".join(sections) + "\n"
