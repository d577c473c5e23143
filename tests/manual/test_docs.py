"""Runs the examples in the README, the docs and the docstrings, and checks that the API reference is whole."""

import doctest
import inspect
import pkgutil
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jbs
from tests.support.paths import ROOT

pytestmark = pytest.mark.once

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
}
MODULES = jbs, jbs.embedding, jbs.layouts, jbs.masks, jbs.mx4, jbs.nn
PUBLIC = {
    f"{module.__name__}.{name}": public
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(public := getattr(module, name))
}


def doctests(public):
    """Those of its own docstring and, for a class, of its members."""
    return doctest.DocTestFinder().find(public, globs={"jax": jax, "jnp": jnp, "jbs": jbs, "nnx": nnx})


@pytest.mark.quick(page="README.md")
@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if "```py" in text))
@pytest.mark.usefixtures("default_promotion")
def test_page(page):
    """The examples on a page share their names, and hold their own assertions."""
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert len(blocks) == PAGES[page].count("```py"), "only a block that opens with ```python alone is run"
    code = "\n".join(blocks)
    assert "assert" in code
    exec(compile(code, page, "exec"), {})


@pytest.mark.thorough
@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert PUBLIC[name].__doc__
    runner = doctest.DocTestRunner()
    for test in doctests(PUBLIC[name]):
        assert runner.run(test).failed == 0


def test_no_docstring_has_an_example_that_is_not_run():
    sources = "\n".join(path.read_text() for path in ROOT.glob("jbs/**/*.py"))
    written = re.findall(r"^ *>>> (.*)", sources, re.MULTILINE)
    run = [example for public in PUBLIC.values() for test in doctests(public) for example in test.examples]
    assert sorted(written) == sorted(example.source.splitlines()[0] for example in run)


def test_the_reference_has_every_public_name_once_and_no_other():
    text = "\n".join(text for page, text in PAGES.items() if page.startswith("docs/api/"))
    listed = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    assert sorted(name for name in listed if not inspect.ismodule(pkgutil.resolve_name(name))) == sorted(PUBLIC)
