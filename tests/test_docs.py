"""Runs the examples in the README, the docs and the docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbs

pytestmark = pytest.mark.once

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
MODULES = jbs, jbs.embedding, jbs.layouts, jbs.masks, jbs.mx4, jbs.nn
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("default_promotion")
def test_page(page):
    """The examples on a page share their names, and hold their own assertions."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {})


@pytest.mark.parametrize("public", [x for x in PUBLIC if not inspect.ismodule(x)], ids=lambda x: x.__name__)
def test_docstring(public):
    assert public.__doc__
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(public, globs={"jax": jax, "jnp": jnp, "jbs": jbs, "nnx": nnx}):
        assert runner.run(test).failed == 0
