"""One family's measurements, and their JSON file."""

import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any, NamedTuple

JBS = "jbs"
PORTABLE = "portable"  # the form of jbs without Hopper's fast path
ALONE = "alone"  # jbs timed by itself, in a work for which its default form takes turns with some peers


class Record(NamedTuple):
    """One measurement. The records of one `work` did the same thing, so their times can be compared."""

    work: str
    library: str
    form: str = ""  # one of a library's ways to do the work; jbs's default has no name
    seconds: float = 0
    error: float | None = None  # relative to a reference, if the result was checked
    amount: float = 0  # the floating-point operations that count, or the least bytes that must be moved
    temporaries: int = 0  # in bytes, as XLA counts them
    peak: int = 0  # the bytes of the arguments, results and temporaries together
    in_turns: bool = False  # whether it took turns with other libraries, which lets a GPU cool down

    @property
    def key(self) -> str:
        return " | ".join(filter(None, (self.work, self.library, self.form)))

    @property
    def rate(self) -> float:
        return self.amount / self.seconds

    def fields(self) -> dict[str, Any]:
        """Those that are not at their defaults, with times and errors cut to five digits."""
        defaults = self._field_defaults
        given = {name: x for name, x in self._asdict().items() if name not in defaults or x != defaults[name]}
        return given | {name: float(f"{given[name]:.5g}") for name in ("seconds", "error") if name in given}


class Comparison(NamedTuple):
    ours: Record
    peer: str
    speedup: float | None


def ratio(theirs: Record | None, ours: Record | None) -> float | None:
    """How many times as fast `ours` is."""
    return theirs.seconds / ours.seconds if ours and theirs else None


@dataclasses.dataclass
class Results:
    device: str
    commit: str
    cores: int  # of the CPU
    tiny: bool = False
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    finished: list[str] = dataclasses.field(default_factory=list)  # the jobs that ended without a failure
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    records: dict[str, Record] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        records = [Record(**record) for record in fields.pop("records")]
        return cls(**fields, records={record.key: record for record in records})

    def save(self, path: Path) -> None:
        """Writes one record a line, in a fixed order. A run that is killed leaves the previous file whole."""
        header = vars(self) | {"versions": dict(sorted(self.versions.items())), "finished": sorted(self.finished)}
        text = json.dumps(header | {"records": []}, indent=1).removesuffix("[]\n}")
        lines = ",\n".join(f"  {json.dumps(record.fields())}" for record in self.sorted_records())
        draft = path.with_suffix(".tmp")
        draft.write_text(f"{text}[\n{lines}\n ]\n}}\n")
        draft.replace(path)

    def sorted_records(self) -> list[Record]:
        return [self.records[key] for key in sorted(self.records)]

    def get(self, work: str, library: str = JBS, form: str = "") -> Record | None:
        return self.records.get(Record(work, library, form).key)

    def forms(self, work: str, library: str) -> list[Record]:
        return [record for record in self.records.values() if (record.work, record.library) == (work, library)]

    def fastest(self, work: str, library: str) -> Record | None:
        return min(self.forms(work, library), key=lambda record: record.seconds, default=None)

    def speedup(self, work: str, library: str, form: str | None = None) -> float | None:
        """Of jbs over one form of a library, or over its fastest. Both times were taken in the same way."""
        theirs = self.fastest(work, library) if form is None else self.get(work, library, form)
        alone = None if theirs and theirs.in_turns else self.get(work, JBS, ALONE)
        return ratio(theirs, alone or self.get(work))

    def ceiling(self, work: str) -> float | None:
        """The best rate that any library reached."""
        return max((record.rate for record in self.records.values() if record.work == work), default=None)

    def share(self, work: str, ceiling: str) -> float | None:
        """The rate of jbs, as a share of the best rate at the work `ceiling`."""
        ours, best = self.get(work), self.ceiling(ceiling)
        return ours.rate / best if ours and best else None
