import os

import pytest

from examples.command_line import MODEL
from examples.llama.pretrained import locate
from tests.examples.checkpoints import save_model
from tests.examples.reference import DenseLlama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def dense(tiny):
    return DenseLlama(tiny, length=64)


@pytest.fixture(scope="session")
def smollm2():
    """JBS_EXAMPLE_MODEL may name a folder that holds the model, for a machine that cannot download it."""
    return locate(os.environ.get("JBS_EXAMPLE_MODEL", MODEL))
