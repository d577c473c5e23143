import pytest


@pytest.fixture(autouse=True)
def users_promotion(default_promotion):
    """These are whole programs, so they run under JAX's own rules."""
