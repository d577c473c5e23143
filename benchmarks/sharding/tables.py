"""The tables of the work on several devices."""

from benchmarks.attention.workloads import PASSES
from benchmarks.harness.markdown import DASH, Report, mib, ms, table, times
from benchmarks.harness.results import JBS, Record, Results
from benchmarks.sharding.workloads import (
    DEVICES,
    EXPERTS,
    HEADS,
    LONG_DEVICES,
    LONG_SHARE,
    LOSS,
    OPTAX,
    SHARE,
    VOCABULARY_WORKS,
    WHOLE,
    compiled,
    devices_form,
    rank_form,
    timed,
)


def _title(name: str) -> str:
    return f"ring attention, {name}" if name in HEADS else name


def kernels(results: Results) -> str:
    rows = []
    for name in (*HEADS, EXPERTS, LOSS):
        for work in (timed(name, step) for step in PASSES):
            ranks = [x for rank in range(DEVICES) if (x := results.get(work, JBS, rank_form(rank)))]
            whole = results.get(work, JBS, WHOLE)
            share = whole._replace(seconds=whole.seconds / DEVICES) if whole else results.get(work, JBS, SHARE)
            if ranks and share:
                fastest, slowest = (pick(ranks, key=lambda x: x.seconds) for pick in (min, max))
                cells = ms(share, 2), ms(fastest, 2) if len(ranks) > 1 else DASH, ms(slowest, 2)
                rows.append([work.replace(name, _title(name)), *cells, times(slowest.seconds / share.seconds)])
    return table(["Work", "An even share, ms", "Fastest rank, ms", "Slowest rank, ms", "Slowest over even"], rows)


def _on(results: Results, name: str, devices: int) -> Record | None:
    return results.get(compiled(name), JBS, devices_form(devices))


def ring_memory(results: Results) -> str:
    rows = [
        [name, devices, f"{devices * LONG_SHARE:,}", mib(own.peak), times(own.peak / alone.peak)]
        for name in HEADS
        for devices in LONG_DEVICES
        if (own := _on(results, name, devices)) and (alone := _on(results, name, 1))
    ]
    return table(["Heads", "Devices", "Tokens", "A device's memory, MiB", "Over one device's"], rows)


def experts_memory(results: Results) -> str:
    rows = [
        [devices, mib(own.temporaries), times(own.temporaries / whole.temporaries)]
        for devices in (1, DEVICES)
        if (own := _on(results, EXPERTS, devices)) and (whole := _on(results, EXPERTS, 1))
    ]
    return table(["Devices", "A device's temporaries, MiB", "Over one device's"], rows)


def vocabulary_memory(results: Results) -> str:
    rows = [
        [work if library == JBS else OPTAX, mib(own.peak), mib(own.temporaries), mib(own.amount)]
        for work in VOCABULARY_WORKS
        for library in (JBS, OPTAX)
        if (own := results.get(compiled(work), library))
    ]
    return table(["Function", "A device's memory, MiB", "Of which temporaries", "Largest collective, MiB"], rows)


REPORT = Report(
    {
        "ranks": kernels,
        "ring memory": ring_memory,
        "sharded experts memory": experts_memory,
        "sharded vocabulary memory": vocabulary_memory,
    }
)
