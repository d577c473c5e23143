"""The programs, and the names of the ways in which plain JAX runs them."""

from benchmarks.harness.jobs import Job, sized
from benchmarks.harness.results import JBS, Record

TOKENS = sized(32_768, 256)
LLAMA, MOE = "training a 1B Llama", "training 4 layers of Qwen3-30B-A3B"
LONGEST, DECODING = "the longest batch", "decoding 128 sequences"
DENSE_MASK, PADDED = "cuDNN with a dense mask", "cuDNN on padded documents"
PADDED_EXPERTS, RAGGED_DOT = "padded documents and experts", "padded documents and jax.lax.ragged_dot"
PADDED_CACHE = "cuDNN on a padded cache"
# What the backward pass keeps of each layer, beside its input and the results of attention.
RECOMPUTING, SAVING = "recomputing the products", "saving the products"
SCANNED = "scanned"  # the form of jbs's decoding step that is the example server's own

TRAINERS = {
    LLAMA: [(library, keeps) for keeps in (RECOMPUTING, SAVING) for library in (JBS, PADDED, DENSE_MASK)],
    MOE: [
        *((library, keeps) for keeps in (SAVING, RECOMPUTING) for library in (JBS, PADDED_EXPERTS)),
        (RAGGED_DOT, RECOMPUTING),
    ],
}
# On the distance between two programs' results. Each rounds to bfloat16 in every layer.
TOLERANCE = 0.05


def label_of(model: str, library: str, keeps: str) -> Record:
    return Record(f"{model}, {keeps}", library)


JOBS = (
    *(Job("llm.with_jax.training", 76, ((name,),), label=name) for name in TRAINERS),
    Job("llm.with_jax.longest", 76),
    Job("llm.with_jax.decoding", 76),
)
