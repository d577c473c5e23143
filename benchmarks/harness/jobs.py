"""The unit of work that the runner starts, and the switch for small operands."""

import dataclasses
import os
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TINY_VARIABLE = "JBS_BENCHMARK_TINY"
# Only a worker of a run with `--tiny` sees this set. The names of jobs and results must not depend on it.
TINY = os.environ.get(TINY_VARIABLE) == "1"


def sized(full: Any, tiny: Any) -> Any:
    return tiny if TINY else full


@dataclasses.dataclass(frozen=True)
class Job:
    """A process that calls one function for each of its cases.

    Attributes:
        target: The function, as `family.with_jax.name` or `family.with_torch.name`.
        gib: The GPU memory that the process may allocate, or 0 to run on the CPU. JAX keeps the results of several
            calls alive at once, so leave room for them.
        cases: The arguments of each call, which JSON must be able to hold.
        label: Tells the jobs of one function apart.
        after: The name of a job that must end first.
        environment: Variables to set for the process.
        cores: If not 0, the process may use only that many CPU cores.
        guest_gib: The GPU memory that the job's `guest.Guest`s need, if it starts any.
        is_exclusive: Whether no other job may use the GPU beside it, however much memory is left.
        is_optional: Whether it takes so long that only a run with `--optional` starts it.
    """

    target: str
    gib: float
    cases: tuple[tuple[Any, ...], ...] = ((),)
    label: str = ""
    after: str = ""
    environment: tuple[tuple[str, str], ...] = ()
    cores: int = 0
    guest_gib: float = 0
    is_exclusive: bool = False
    is_optional: bool = False

    @property
    def name(self) -> str:
        return f"{self.target} {self.label}".strip()

    @property
    def framework(self) -> str:
        return self.target.split(".")[-2].removeprefix("with_")
