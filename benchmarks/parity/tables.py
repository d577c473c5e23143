"""The table of differences from blksprs."""

from benchmarks.harness.markdown import Report, table
from benchmarks.harness.results import Results
from benchmarks.parity.workloads import OPERATIONS, TF32


def differences(results: Results) -> str:
    rows = []
    for title, is_tf32 in {"Attention, products and the linear layer, in TF32": True, "All others": False}.items():
        own = {name: x.tolerance for name, x in OPERATIONS.items() if (x.tolerance == TF32) == is_tf32}
        if errors := [record.error for record in map(results.get, own) if record]:
            rows.append([title, f"{len(errors)} of {len(own)}", f"{max(errors):.1e}", f"{max(own.values()):.0e}"])
    text = table(["Operations", "Agree", "Largest difference", "Tolerance"], rows)
    return text + "".join(f"\n\n`{what}` failed with `{why}`." for what, why in sorted(results.failures.items()))


REPORT = Report({"parity": differences})
