"""A folder for each family of operations. `docs/internals/development.md` explains the layout and the markers."""

import pytest

# Failed assertions in shared checks show their values too.
pytest.register_assert_rewrite(
    "tests.support", "tests.attention.checks", "tests.matmul.checks", "tests.ragged_dot.checks"
)
