import pytest

from jbs.core import device
from jbs.launch import toolchain


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small problems take several chunks.

    The assumed GPU is part of `jit`'s cache key, so a GPU that no other test assumes keeps these programs apart.
    """
    toolchain.load()  # `config` imports Triton, which must wait until the interpreter has been set up.
    from jbs.ops.attention.selected import config, xla

    monkeypatch.setattr(config, "LEAST_CHUNK_BYTES", 2**12)
    monkeypatch.setattr(config, "SCORE_BYTES", 1)
    monkeypatch.setattr(xla, "_ENTRIES_PER_STEP", 2**13)
    with device.assume(device.Device((device.attached() or device.HOPPER).capability, multiprocessors=3)):
        yield
