import pytest

from tests.examples.checkpoints import save_model
from tests.examples.reference import DenseLlama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def dense(tiny):
    return DenseLlama(tiny, length=64)
