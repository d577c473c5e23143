"""Work for eight devices, in bfloat16. The experts and the vocabulary are those of the other benchmarks."""

from benchmarks.attention.workloads import PASSES
from benchmarks.harness.jobs import Job, sized

DEVICES, HEAD_SIZE = 8, sized(128, 16)
HEADS = {"16 heads": sized((16, 16), (2, 2)), "32 over 8 heads": sized((32, 8), (4, 1))}
TIMED_TOKENS = sized(131072, 256)
LONG_SHARE = sized(65536, 32)  # each device's tokens, where memory is measured
LONG_DEVICES = (1, DEVICES, 64)

WHOLE, SHARE = "one GPU for the whole", "one GPU for a share"
OPTAX = "Optax"
EXPERTS, LOSS = "experts", "cross-entropy"
VOCABULARY_WORKS = "`selective_log_softmax`", "`linear_cross_entropy`", "`linear_log_probs`"


def timed(name: str, step: str) -> str:
    return f"{name}, {step}"


def rank_form(rank: int) -> str:
    return f"rank {rank}"


def compiled(name: str) -> str:
    return f"{name}, {PASSES[1]}, compiled"


def devices_form(devices: int) -> str:
    return f"{devices} devices"


JOBS = (
    *(Job("sharding.with_jax.ring", 22, ((name,),), label=name) for name in HEADS),
    Job("sharding.with_jax.experts", 12),
    Job("sharding.with_jax.loss", 8),
    *(
        Job("sharding.with_jax.ring_memory", 1, ((name, devices),), label=f"{name} on {devices}")
        for name in HEADS
        for devices in LONG_DEVICES
    ),
    Job("sharding.with_jax.experts_memory", 1, ((1,), (DEVICES,))),
    Job("sharding.with_jax.vocabulary_memory", 1),
)
