"""The sparse layer and the transformers."""

from typing import NamedTuple

from benchmarks.harness.jobs import Job
from benchmarks.harness.results import JBS, Record

LINEAR = "SparseLinear, forward + backward"
MASK_ALONE, CAUSAL_MASK = "cuDNN with a dense mask", "cuDNN with a dense mask and is_causal"
HEADS = (8, 16)


class Variant(NamedTuple):
    """One way to run the transformer. Those with as many heads compute the same thing."""

    heads: int
    attention: str = JBS
    checkpoints: bool = False  # each layer
    scans: bool = False  # over the layers
    saves_attention: bool = False  # through the checkpoint's policy

    @property
    def label(self) -> Record:
        layers = ", checkpointed" * self.checkpoints + " saving attention" * self.saves_attention
        layers += ", scanned" * self.scans
        return Record(f"transformer, {self.heads} heads{layers}", self.attention)


COMPARED = tuple(Variant(heads, attention) for heads in HEADS for attention in (JBS, MASK_ALONE, CAUSAL_MASK))
# These are also timed with a scan over the layers.
SCANNED = (
    Variant(8, checkpoints=True),
    Variant(8, checkpoints=True, saves_attention=True),
    Variant(8),
    Variant(8, CAUSAL_MASK),
)
VARIANTS = tuple(dict.fromkeys((*COMPARED, *SCANNED, *(variant._replace(scans=True) for variant in SCANNED))))

JOBS = (Job("models.with_jax.transformers", 46), Job("models.with_jax.sparse_linear", 10))
