"""The target GPU, which kernel configs are chosen for."""

import dataclasses

import jax

from jbs.core import backends, contexts

# Every GPU since Ampere offers a program this many bytes, and those of compute capability 8.6, 8.9 and 12.x no more.
LEAST_SHARED_MEMORY = 99 * 1024
_SHARED_MEMORY = dict.fromkeys((80, 87), 163 * 1024) | dict.fromkeys((90, 100, 103, 110), 227 * 1024)


@dataclasses.dataclass(frozen=True)
class Device:
    capability: int  # 80 for compute capability 8.0
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def hopper_refusal(self) -> str | None:
        """Why this GPU cannot run Hopper's kernels, or None if it can."""
        return None if self.is_hopper else f"the GPU must have compute capability 9.0, and has {self.capability / 10}"

    @property
    def shared_memory(self) -> int:
        """The most bytes of shared memory that one program may use."""
        return _SHARED_MEMORY.get(self.capability, LEAST_SHARED_MEMORY)


AMPERE = Device(80, 108)
HOPPER = Device(90, 132)
BY_NAME = {
    "A100": AMPERE,
    "A10": Device(86, 72),
    "L40S": Device(89, 142),
    "H100": HOPPER,
    "H200": HOPPER,
    "B200": Device(100, 148),
    "RTX 5090": Device(120, 170),
}

# `with assume(AMPERE):` chooses configs for that GPU and, on a machine that has none, compiles for it.
assume = contexts.device


def attached() -> Device | None:
    """The first CUDA GPU of this process, which is the one that jax-triton compiles for."""
    first = jax.local_devices()[0]
    if "cuda" not in first.client.platform_version.lower():
        return None
    major, minor = first.compute_capability.split(".")
    return Device(10 * int(major) + int(minor), first.core_count)


def target() -> Device:
    """The GPU to choose configs for. The interpreter counts as a Hopper GPU."""
    device = assume.value or (HOPPER if backends.process_choice() == "interpret" else attached())
    if device is None:
        raise RuntimeError("the triton backend found no CUDA GPU to compile for: check jax.devices()")
    if device.capability < AMPERE.capability:
        raise RuntimeError(
            f"jbs's kernels need compute capability 8.0 (Ampere) or later, and this GPU has "
            f"{device.capability / 10}: set JBS_BACKEND=xla"
        )
    return device
