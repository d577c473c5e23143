"""The programs, and the names of the ways in which plain JAX runs them."""

from benchmarks.harness.jobs import Job, sized
from benchmarks.harness.results import JBS, Record

TOKENS = sized(32_768, 256)
LLAMA, MOE = "training a 1B Llama", "training 4 layers of Qwen3-30B-A3B"
LONGEST, DECODING = "the longest batch", "decoding 128 sequences"
DENSE_MASK, PADDED = "cuDNN with a dense mask", "cuDNN on padded documents"
PADDED_EXPERTS, RAGGED_DOT = "padded documents and experts", "padded documents and jax.lax.ragged_dot"
PADDED_CACHE = "cuDNN on a padded cache"
UNROLLED, SCANNED = LAYERS = "unrolled", "scanned and checkpointed"

# The libraries of each training step.
TRAINERS = {
    LLAMA: dict.fromkeys(LAYERS, (JBS, PADDED, DENSE_MASK)),
    MOE: {UNROLLED: (JBS, PADDED_EXPERTS), SCANNED: (JBS, PADDED_EXPERTS, RAGGED_DOT)},
}
# On the distance between two programs' results. Each rounds to bfloat16 in every layer, which also sends the tokens
# whose router is nearly undecided to other experts.
TOLERANCES = {LLAMA: 0.05, MOE: 0.1, DECODING: 0.05}


def label_of(model: str, layers: str, library: str = JBS) -> Record:
    return Record(f"{model}, {layers}", library)


JOBS = (
    *(Job("llm.with_jax.training", 76, ((name,),), label=name, is_exclusive=True) for name in TRAINERS),
    Job("llm.with_jax.longest", 76, is_exclusive=True),
    Job("llm.with_jax.decoding", 76, is_exclusive=True),
)
