"""The table of the xla backend on a CPU."""

from collections.abc import Iterator

from benchmarks.cpu.workloads import ATTENTION, BLOCK, CORES, DENSITY, SIZE
from benchmarks.harness.markdown import Report, mib, ms, table, times
from benchmarks.harness.patterns import on_pattern
from benchmarks.harness.results import Comparison, Results
from benchmarks.matmul.tables import STEPS, dense_comparisons


def dense_baselines(results: Results) -> Iterator[Comparison]:
    for cores in CORES:
        yield from dense_comparisons(results, [(BLOCK, DENSITY)], SIZE, "`jnp.matmul`", f", {cores}")


def everything(results: Results) -> str:
    speedups, rows = {x.ours.work: x.speedup for x in dense_baselines(results)}, []
    for name in (*STEPS, ATTENTION):
        works = [f"{name if name == ATTENTION else on_pattern(name, BLOCK, DENSITY)}, {cores}" for cores in CORES]
        if found := [record for record in map(results.get, works) if record]:
            pairs = ((ms(results.get(x), 0), times(speedups.get(x) or results.speedup(x, "JAX"))) for x in works)
            rows.append([name, *(cell for pair in pairs for cell in pair), mib(found[0].temporaries)])
    titles = (title for cores in CORES.values() for title in (f"{cores or results.cores} cores, ms", "Against dense"))
    return table(["Work", *titles, "Temporaries, MiB"], rows)


REPORT = Report({"cpu": everything}, dense_baselines=dense_baselines)
