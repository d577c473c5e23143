"""Marks that several families use."""

import pytest

# A process keeps the GPU memory that it has used, so tests that need tens of GiB share one.
HUGE = pytest.mark.xdist_group("huge")
