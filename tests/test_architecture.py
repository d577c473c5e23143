"""Imports point one way. These tests read the source, so they also see what is imported late or only for types."""

import ast
import importlib.util
import pkgutil
import sys
from pathlib import Path

import pytest

import jbs

pytestmark = pytest.mark.once

ROOT = Path(__file__).parent.parent
# From the top down. The rest of jbs holds the data types and their helpers: it imports no layer.
LAYERS = "jbs.demo", "jbs.nn", "jbs.embedding", "jbs.mx4", "jbs.ops", "jbs.backends", "jbs_kernels"


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def depth(module):
    return next((place for place, layer in enumerate(LAYERS) if within(module, layer)), len(LAYERS))


def imports_of(path, package):
    """The full names that a file imports, by a statement or by `import_module` of a constant."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def all_imports():
    for folder, package in (ROOT, "jbs"), (ROOT / "kernels", "jbs_kernels"):
        for path in folder.glob(f"{package}/**/*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            for name in imports_of(path, ".".join(parts[:-1])):
                yield ".".join(parts).removesuffix(".__init__"), name


IMPORTS = set(all_imports())


def importers(*packages, outside=()):
    return {module for module, name in IMPORTS if within(name, *packages) and not within(module, *outside)}


def test_no_module_imports_a_layer_above_it():
    upward = {(module, name) for module, name in IMPORTS if module != "jbs" and depth(name) < depth(module)}
    assert upward == {("jbs.array", "jbs.ops.elementwise")}  # BlockSparse's operators


def test_the_top_of_jbs_is_no_way_round():
    """`import jbs` and `from jbs import matmul` reach every layer."""
    exported = set(jbs.__all__) - {module.name for module in pkgutil.iter_modules(jbs.__path__)}
    top = {"jbs", *(f"jbs.{name}" for name in exported)}
    users = {module for module, name in IMPORTS if name in top}
    assert {module for module in users if not within(module, "jbs.demo")} == {
        "jbs.array",  # for its operators
        "jbs.ops.operation",  # for `__version__`
    }


def test_only_the_backends_import_kernels_or_triton():
    assert not importers("jbs_kernels", "triton", "jax_triton", outside=("jbs.backends", "jbs_kernels"))
    assert not {module for module in importers("jbs_kernels", "triton") if within(module, "jbs.backends.xla")}


def test_kernels_import_only_triton_and_the_standard_library():
    packages = {name.split(".")[0] for module, name in IMPORTS if within(module, "jbs_kernels")}
    assert packages - sys.stdlib_module_names == {"jbs_kernels", "triton"}


def test_only_nn_imports_flax():
    assert importers("flax")
    assert not importers("flax", outside=("jbs.nn",))
