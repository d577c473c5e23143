"""The tables of products."""

import itertools
from collections.abc import Iterable, Iterator

from benchmarks.ceilings.tables import with_cublas_rate
from benchmarks.ceilings.workloads import DENSE_PRODUCT
from benchmarks.harness.markdown import Report, against, ms, percent, span, table, teraflops, times
from benchmarks.harness.patterns import PATTERNS, SIZE, on_pattern
from benchmarks.harness.results import JBS, PORTABLE, Comparison, Results
from benchmarks.matmul.workloads import PRODUCTS, steps_of

PEERS = ("PyTorch BSR", "blksprs")
STEPS = [name for product in PRODUCTS for name in steps_of(product)]


def products(results: Results) -> str:
    rows = []
    for name, (block, density) in itertools.product(STEPS, PATTERNS):
        if ours := results.get(work := on_pattern(name, block, density)):
            speedups = [*(results.speedup(work, peer) for peer in PEERS), results.speedup(work, JBS, PORTABLE)]
            figures = ms(ours), teraflops(ours), percent(results.share(work, DENSE_PRODUCT))
            rows.append([name, block, percent(density), *figures, *map(times, speedups)])
    header = ["Work", "Block", "Stored", "ms", "TFLOP/s", "Of cuBLAS", *(f"Against {x}" for x in (*PEERS, PORTABLE))]
    return with_cublas_rate(results, table(header, rows))


def dense_comparisons(
    results: Results, patterns: Iterable[tuple[int, float]], size: int, peer: str, suffix: str = ""
) -> Iterator[Comparison]:
    """Sets each product against the dense one, which counts twice for the gradients."""
    if rate := results.ceiling(DENSE_PRODUCT + suffix):
        for pattern, product in itertools.product(patterns, PRODUCTS):
            for count, name in enumerate(steps_of(product), 1):
                if ours := results.get(on_pattern(name, *pattern) + suffix):
                    yield Comparison(ours, peer, count * 2 * size**3 / rate / ours.seconds)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    names = [name for product, flags in PRODUCTS.items() if not all(flags) for name in steps_of(product)]
    works = [on_pattern(name, *pattern) for name in names for pattern in PATTERNS]
    yield "Products with one block-sparse matrix", against(results, works, {PEERS[0]: "PyTorch's block-sparse kernels"})
    sparsest = [on_pattern(name, 128, 0.1) for name in names]
    speedups = span(x.speedup for x in dense_baselines(results) if x.ours.work in sparsest)
    yield "The same, with a tenth of the blocks of 128 stored", speedups and f"{speedups} cuBLAS's dense product"


def dense_baselines(results: Results) -> Iterator[Comparison]:
    return dense_comparisons(results, PATTERNS, SIZE, "cuBLAS's dense product")


REPORT = Report({"matmul": products}, headlines, dense_baselines)
