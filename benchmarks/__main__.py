"""Checks and times jbs beside its peers, and makes the manual's tables from the results."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks import pages
from benchmarks.harness import scheduler
from benchmarks.harness.jobs import ROOT
from benchmarks.harness.results import Results
from benchmarks.registry import FAMILIES, jobs_of

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def family(name: str) -> str:
    if name not in FAMILIES:
        raise argparse.ArgumentTypeError(f"there is no family {name!r}; there are {', '.join(FAMILIES)}")
    return name


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True)

    runs = commands.add_parser("run", help="check and time families, and write a JSON file for each")
    runs.set_defaults(command=run)
    runs.add_argument("families", nargs="*", type=family, help=f"by default all, in this order: {' '.join(FAMILIES)}")
    runs.add_argument(
        "--torch-python",
        type=shlex.split,
        help="the command that starts a Python with PyTorch and the peers that need it, which are otherwise left out",
    )
    runs.add_argument("--out", type=Path, default=Path("results"), help="the folder for the JSON files")
    runs.add_argument("--resume", action="store_true", help="keep what that folder holds, and measure only the rest")
    runs.add_argument("--seconds", type=positive, help="stop after this long; --resume goes on from there")
    runs.add_argument("--match", default="", help="run only the jobs whose names contain this text")
    runs.add_argument("--optional", action="store_true", help="also run the jobs in which a peer autotunes for minutes")
    runs.add_argument("--processes", type=positive, default=min(CORES, 15), help="how many work at once")
    runs.add_argument("--commit", help="the commit to record, where git cannot tell")
    runs.add_argument("--tiny", action="store_true", help="use small operands, to try the benchmarks, even on a CPU")

    shows = commands.add_parser("show", help="print the tables of a run")
    shows.set_defaults(command=show)
    shows.add_argument("folder", nargs="?", type=Path, default=Path("results"), help="a run's JSON files")

    writes = commands.add_parser("docs", help="rewrite the manual's tables and chart from benchmarks/results/")
    writes.set_defaults(command=docs)
    writes.add_argument("folder", nargs="?", type=Path, help="a run whose JSON files are first copied there")
    return parser.parse_args()


def current_commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def run(args: argparse.Namespace) -> None:
    families = list(dict.fromkeys(args.families or FAMILIES))
    gpu, gpu_gib = scheduler.find_gpu()
    if not gpu and not args.tiny and any(job.gib for name in families for job in jobs_of(name)):
        sys.exit("these families need an NVIDIA GPU; without one, run the family cpu, or pass --tiny")
    setup = {"device": gpu or "CPU", "commit": args.commit or current_commit(), "cores": CORES, "tiny": args.tiny}
    kept = pages.load(args.out) if args.resume else {}
    results = {name: kept.get(name) or Results(**setup) for name in families}
    for name, own in results.items():
        if differing := [f"{key} {getattr(own, key)}" for key, value in setup.items() if getattr(own, key) != value]:
            sys.exit(f"cannot resume {name}, which was measured with {' and '.join(differing)}")

    jobs = {name: [job for job in jobs_of(name, args.optional) if args.match in job.name] for name in families}
    if not any(jobs.values()):
        sys.exit(f"no job's name contains {args.match!r}")
    pythons = {"jax": [sys.executable], **({"torch": args.torch_python} if args.torch_python else {})}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the workers are ended too
    unfinished = scheduler.Scheduler(results, args.out, pythons, args.processes, gpu_gib).run(jobs, args.seconds)
    for name, own in results.items():
        print(f"{name}: {len(own.records)} results")
        for what, why in own.failures.items():
            print(f"  failed: {what}: {why}")
    if unfinished:
        sys.exit(f"--resume would run these jobs: {'; '.join(unfinished)}")


def loaded(folder: Path) -> dict[str, Results]:
    return pages.load(folder) or sys.exit(f"{folder} holds no results")


def show(args: argparse.Namespace) -> None:
    results = loaded(args.folder)
    tables = pages.tables(results, families=results)
    print("\n\n".join(f"## {name}\n\n{text}" for name, text in tables.items()))


def docs(args: argparse.Namespace) -> None:
    if args.folder and args.folder.resolve() != pages.RESULTS:
        results = loaded(args.folder)
        if any(own.tiny for own in results.values()):
            sys.exit("a run with --tiny measures nothing, so it cannot go into the manual")
        pages.RESULTS.mkdir(exist_ok=True)
        for name in results:
            shutil.copyfile(args.folder / f"{name}.json", pages.RESULTS / f"{name}.json")
    for path, text in pages.rendered(loaded(pages.RESULTS)).items():
        path.write_text(text)


if __name__ == "__main__":
    parsed = arguments()
    parsed.command(parsed)
