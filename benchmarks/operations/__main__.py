"""Compares the results of jbs's operations with those of blksprs (parity), or their times (speed)."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from benchmarks.common import SIZE
from benchmarks.operations import parity, speed
from benchmarks.operations.catalog import BUILDS, CASES, HARD_SCATTERS, OPERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("command", choices=("parity", "speed"))
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--torch-python", type=shlex.split, help="the command that starts a Python with blksprs")
    peer.add_argument("--no-peer", action="store_true", help="run jbs alone")
    parser.add_argument("--only", nargs="+", default=[""], help="the operations whose names start with one of these")
    parser.add_argument("--case", nargs="+", type=int, choices=CASES, default=list(CASES), help="block sizes to time")
    parser.add_argument("--tiny", action="store_true", help="small operands, to try the benchmark itself")
    parser.add_argument(
        "--processes",
        type=int,
        default=min(14, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 2),
        help="how many run parity, or compile blksprs's kernels before it is timed; 1 skips that compilation",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the tables and the JSON")
    args = parser.parse_args()
    if args.processes < 1:
        parser.error("--processes must be at least 1")
    if args.command == "parity":
        known = [name for name, operation in OPERATIONS.items() if operation.shared and name not in HARD_SCATTERS]
    else:
        known = [name for name, operation in OPERATIONS.items() if operation.timed] + list(BUILDS)
    for start in args.only:
        if not any(name.startswith(start) for name in known):
            parser.error(f"no operation starts with {start!r}; there are {', '.join(known)}")
    names = [name for name in known if name.startswith(tuple(args.only))]
    commands = {"jbs": [sys.executable, "-m", "benchmarks.operations.ours"]}
    if args.torch_python:
        commands["blksprs"] = [*args.torch_python, "-m", "benchmarks.operations.theirs"]
    args.out.mkdir(parents=True, exist_ok=True)

    if args.command == "parity":
        markdown, is_good = parity.run(names, commands, 128 if args.tiny else 256, args.processes)
    else:
        size, batch = (256, 2) if args.tiny else (SIZE, None)
        blocks = list(dict.fromkeys(args.case))
        markdown, is_good = speed.run(names, blocks, commands, size, batch, args.processes, args.out)
    (args.out / f"operations-{args.command}.md").write_text(markdown)
    print(f"\n{markdown}")
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
