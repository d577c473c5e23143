"""The work for the CPU, which runs once on all its cores and once on two."""

from benchmarks.harness.jobs import Job, sized

SIZE, BLOCK, DENSITY = sized(4096, 256), 64, 0.1
TOKENS, WINDOW = sized((8192, 256), (256, 64))
ATTENTION = "attention"
CORES = {"all cores": 0, "2 cores": 2}

JOBS = tuple(Job("cpu.with_jax.everything", 0, ((name,),), label=name, cores=cores) for name, cores in CORES.items())
