"""Checks and times jbs and its peers, one process after another, and writes a table and JSON."""

import argparse
import dataclasses
import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.common import Record
from benchmarks.report import Report

PARTS = {
    "gpu": "benchmarks.gpu",
    "peers": "benchmarks.torch_peers",
    "attention": "benchmarks.attention.gpu",
    "attention-peers": "benchmarks.attention.peers",
    "logits": "benchmarks.logits.gpu",
    "logits-peers": "benchmarks.logits.peers",
    "embedding": "benchmarks.embedding.gpu",
    "embedding-peers": "benchmarks.embedding.peers",
    "models": "benchmarks.models.gpu",
    "models-peers": "benchmarks.models.peers",
    "cpu": "benchmarks.cpu",
}
# These start both libraries themselves, as commands of `benchmarks.operations`.
OPERATIONS = {"parity": "parity", "operations": "speed"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = [*PARTS, *OPERATIONS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument(
        "--torch-python",
        type=shlex.split,
        help="the command that starts a Python with PyTorch and blksprs, which need their own Triton",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the table and the JSON")
    args = parser.parse_args()
    if any(part.endswith(("peers", "parity")) for part in args.only) and not args.torch_python:
        others = " ".join(part for part in parts if not part.endswith(("peers", "parity")))
        parser.error(f"the peers need --torch-python; to do without, pass --only {others}")
    args.out.mkdir(parents=True, exist_ok=True)

    records, versions = [], {}
    for part in (part for part in args.only if part in PARTS):
        command = [*(args.torch_python if part.endswith("peers") else [sys.executable]), "-m", PARTS[part]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                fields = json.loads(line)
                if "versions" in fields:
                    versions |= fields["versions"]
                else:
                    records.append(Record(**fields))
                    print(f"\r{len(records)} timings", end="", file=sys.stderr)
                results = {"versions": versions, "records": list(map(dataclasses.asdict, records))}
                (args.out / "benchmark.json").write_text(json.dumps(results, indent=1))
        if process.returncode:
            sys.exit(f"\nthe {part} part failed; the timings before that are in {args.out / 'benchmark.json'}")
    sections, failed = [Report(records).markdown(args.only, versions)] if records else [], []
    peer = ["--torch-python", shlex.join(args.torch_python)] if args.torch_python else ["--no-peer"]
    for part in (part for part in args.only if part in OPERATIONS):
        section = args.out / f"operations-{OPERATIONS[part]}.md"
        section.unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.operations", OPERATIONS[part], *peer, "--out", str(args.out)]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            failed.append(part)
        if section.exists():
            sections.append(section.read_text())
    markdown = "\n".join(sections)
    (args.out / "benchmark.md").write_text(markdown)
    print(f"\n{markdown}")
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
