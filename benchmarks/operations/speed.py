"""Times both libraries, one after the other, and sets jbs against blksprs and the memory floor."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.markdown import judged, table
from benchmarks.operations import worker
from benchmarks.operations.catalog import BUILDS, CASES, COPY, OPERATIONS

SPEEDUP, NEAR_FLOOR, STREAMING, BUILD_SECONDS = 1.2, 0.9, 0.75, 1.0
MOST_DRIFT = 1.1  # between the slowest and the fastest device copy of a run


class Timings:
    """Each library's answers by job."""

    def __init__(self) -> None:
        self.answers: dict[str, dict[str, worker.Answer]] = {"jbs": {}, "blksprs": {}}

    @property
    def copy_rates(self) -> list[float]:
        copies = [a for job, a in self.answers["jbs"].items() if job.startswith(COPY) and "error" not in a]
        return [a["bytes"] / a["seconds"] for a in copies] or [float("nan")]

    def cells(self, name: str, block: int) -> list[str]:
        """The milliseconds, the ratio to blksprs and the share of a copy's bandwidth."""
        ours, theirs = (side.get(f"{name}:{block}", {}) for side in self.answers.values())
        if "seconds" not in ours:
            return ["**failed**" if ours else "-", "-", "-"]
        share, ratio = ours["bytes"] / ours["seconds"] / max(self.copy_rates), "**failed**" if theirs else "-"
        if "seconds" in theirs:
            factor = theirs["seconds"] / ours["seconds"]
            ratio = judged(f"{factor:.2f}x", factor >= SPEEDUP or share >= NEAR_FLOOR)
        is_enough = share >= STREAMING or not OPERATIONS[name].streams
        return [f"{ours['seconds'] * 1e3:.3f}", ratio, judged(f"{share:.1%}", is_enough)]

    def build_row(self, job: str) -> list[str]:
        seconds = self.answers["jbs"][job].get("seconds")
        return [
            worker.parsed(job)[0],
            "**failed**" if seconds is None else judged(f"{seconds:.3f}", seconds < BUILD_SECONDS),
        ]

    def markdown(self, size: int) -> str:
        ours = self.answers["jbs"]
        builds = [job for job in ours if job.startswith(BUILDS)]
        sections = ["### Row, indexing and rearranging operations"]
        if timed := [(name, block) for name, block in map(worker.parsed, ours) if name in OPERATIONS]:
            names, blocks = (list(dict.fromkeys(column)) for column in zip(*timed, strict=True))
            device = next((a["device"] for a in ours.values() if "device" in a), "unknown device")
            intro = (
                f"{device}, bfloat16, {size} x {size}, one pattern for the batch. A copy moves "
                f"{max(self.copy_rates) / 1e9:,.0f} GB/s; an operation is credited with the least bytes it must move. "
                f"Targets: {SPEEDUP}x blksprs or {NEAR_FLOOR:.0%} of copy bandwidth, "
                f"and {STREAMING:.0%} for copies and row operations."
            )
            if (drift := max(self.copy_rates) / min(self.copy_rates)) > MOST_DRIFT:
                intro += f" **One copy took {drift:.1f} times as long as another: run this again on an idle GPU.**"
            titles = [(f"{block}, {CASES[block][0]:.0%}: ms", "Against blksprs", "Of a copy") for block in blocks]
            rows = [[name, *(cell for block in blocks for cell in self.cells(name, block))] for name in names]
            sections += [intro, table(["Operation", *(title for case in titles for title in case)], rows)]
        if builds:
            header = [f"Static layout of about {(size // 8) ** 2:,} blocks", f"Seconds, target {BUILD_SECONDS:g}"]
            sections.append(table(header, map(self.build_row, builds)))
        return "\n\n".join(sections) + "\n"


def warm(command: list[str], jobs: list[str], size: int, processes: int) -> None:
    """Fills Triton's disk cache for blksprs, on smaller operands whose sizes are still multiples of 16."""
    command = [*command, "warm", "--size", str(min(size, 4096)), "--batch", "16"]
    step = -(-len(jobs) // processes)  # Neighbours share kernels.
    shares = [jobs[start : start + step] for start in range(0, len(jobs), step)]
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda share: list(worker.answers(command, share, OMP_NUM_THREADS="1")), shares))


def run(
    names: Sequence[str],
    blocks: Sequence[int],
    commands: dict[str, list[str]],
    size: int,
    batch: int | None,
    processes: int,
    out: Path,
) -> tuple[str, bool]:
    """The tables, and whether everything ran. A missed target is marked, and is no failure."""
    timings, timed = Timings(), [name for name in names if name in OPERATIONS]
    cases = {block: [name for name in timed if block in OPERATIONS[name].blocks] for block in blocks}
    jobs = {
        "jbs": [f"{name}:{block}" for block in blocks if cases[block] for name in (COPY, *cases[block])]
        + [f"{name}:16" for name in names if name in BUILDS],
        "blksprs": [f"{name}:{block}" for block in blocks for name in cases[block] if OPERATIONS[name].shared],
    }
    options = ["speed", "--size", str(size), *(["--batch", str(batch)] if batch else [])]
    for library, command in commands.items():
        if library == "blksprs" and jobs[library] and processes > 1:
            print("compiling blksprs's kernels", flush=True)
            warm(command, jobs[library], size, processes)
        for answer in worker.answers([*command, *options], jobs[library]):
            job = answer.pop("job")
            timings.answers[library][job] = answer
            if "error" in answer:
                print(f"{library} {job} failed: {answer['error']}", flush=True)
            else:
                print(f"{library} {job}: {answer['seconds'] * 1e3:.3f} ms", flush=True)
            (out / "operations-speed.json").write_text(json.dumps(timings.answers, indent=1))
            (out / "operations-speed.md").write_text(timings.markdown(size))
    return timings.markdown(size), not any("error" in a for side in timings.answers.values() for a in side.values())
