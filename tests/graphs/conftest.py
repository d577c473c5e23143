import pytest

from jbs.ops.common import csr_config


@pytest.fixture
def short_pieces(monkeypatch):
    """Pieces of 4 entries, and pieces of 3 of those, so that a row of 40 needs a tree of three levels."""
    monkeypatch.setattr(csr_config, "_PIECES", (4, 4))
    monkeypatch.setattr(csr_config, "_ATTENTION_PIECE", 4)
    monkeypatch.setattr(csr_config, "_FAN_IN", 3)
