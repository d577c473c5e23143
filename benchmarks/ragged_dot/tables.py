"""The table of `ragged_dot`."""

from collections.abc import Iterator

from benchmarks.harness.markdown import DASH, Report, against, mib, ms, table, teraflops, times
from benchmarks.harness.results import JBS, PORTABLE, Results
from benchmarks.ragged_dot.workloads import GROUPS, PASSES

WORKS = [f"{groups}, {step}" for groups in GROUPS for step in PASSES]
PEERS = {"PyTorch": "PyTorch's grouped product", "JAX": "`jax.lax.ragged_dot`"}


def experts(results: Results) -> str:
    rows = []
    for ours in filter(None, map(results.get, WORKS)):
        speedups = [*(results.speedup(ours.work, peer) for peer in PEERS), results.speedup(ours.work, JBS, PORTABLE)]
        plain = results.fastest(ours.work, "JAX")
        memory = mib(ours.temporaries), mib(plain.temporaries) if plain else DASH
        rows.append([ours.work, ms(ours), teraflops(ours), *map(times, speedups), *memory])
    peers = [f"Against {peer}" for peer in (*PEERS, PORTABLE)]
    return table(["Groups", "ms", "TFLOP/s", *peers, "Temporaries, MiB", "JAX's temporaries, MiB"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    yield "`ragged_dot` for a mixture of experts", against(results, WORKS, PEERS)


REPORT = Report({"ragged_dot": experts}, headlines)
