"""The logits that every library gets."""

from typing import NamedTuple

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.jobs import Job, sized

TEMPERATURE = 0.7
SPREAD = 3  # the standard deviation of the logits
CHECKED = 16  # the last rows, which are compared with float64

# Which of the log-probabilities (0) and the entropy (1) each function returns.
FUNCTIONS = {"entropy": (1,), "log-probabilities": (0,), "both": (0, 1)}
# How many times each must move the logits' bytes.
PASSES = {"forward": 1, "forward + backward": 3}


class Shape(NamedTuple):
    rows: int
    vocabulary: int
    indices: int = 1  # in each row
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.rows:,} x {self.vocabulary:,} {self.dtype}" + f", {self.indices} indices" * (self.indices > 1)

    @property
    def dimensions(self) -> tuple[int, int]:
        return sized((self.rows, self.vocabulary), (CHECKED, 200))

    @property
    def gib(self) -> int:
        """The memory for the logits, for float32 copies of them, and for several gradients."""
        return 6 + round(9 * self.rows * self.vocabulary * (4 if self.dtype == "float32" else 2) / 2**30)

    def work(self, function: str, step: str) -> str:
        return f"{self.name}, {function}, {step}"


# Every function is timed on the usual shapes, and only "both" on the others.
USUAL = (Shape(8192, 128_256), Shape(8192, 50_257))
OTHERS = (
    Shape(8192, 128_256, dtype="float32"),
    Shape(8192, 128_256, indices=64),
    Shape(1024, 1_048_583),
    Shape(16, 33_554_467),
    Shape(1_048_576, 1000),
    Shape(4_194_304, 256),
)

JOBS = (
    *(
        Job(f"logits.with_{framework}.workload", shape.gib, tuple((name, *shape) for name in FUNCTIONS), shape.name)
        for framework in ("torch", "jax")
        for shape in USUAL
    ),
    *(Job("logits.with_jax.workload", shape.gib, (("both", *shape),), shape.name) for shape in OTHERS),
    *ceilings.JOBS,
)
