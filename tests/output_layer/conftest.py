import jax
import pytest

from jbs.ops.output_layer import config


@pytest.fixture
def chunks_of(monkeypatch):
    """A function that makes chunks of so many rows, and of half as many classes."""

    def set_sizes(rows, **others):
        sizes = dict.fromkeys(["LEAST_ROWS", "MOST_ROWS", "STATISTICS_ROWS"], rows)
        for name, size in (sizes | {"CHUNK_BYTES": 1, "TILE": rows // 2} | others).items():
            monkeypatch.setattr(config, name, size)
        jax.clear_caches()

    yield set_sizes
    jax.clear_caches()


@pytest.fixture
def small_chunks(chunks_of):
    chunks_of(32)
