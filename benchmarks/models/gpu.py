"""Times `ragged_dot`, `SparseLinear` and a transformer on a GPU, with their peers in JAX."""

import os

from benchmarks.jax_side import device_copy, on_a_gpu
from benchmarks.models import layers, ragged, transformer
from benchmarks.models.workloads import GROUPS, TRANSFORMER_HEADS


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    with on_a_gpu():
        device_copy()
        layers.workload()
        for groups in GROUPS:
            ragged.workload(groups)
        for heads in TRANSFORMER_HEADS:
            transformer.workload(heads)


if __name__ == "__main__":
    main()
