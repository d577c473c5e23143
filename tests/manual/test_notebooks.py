"""Runs the notebooks, each in a kernel of its own. They hold their own assertions."""

import ast
import os
import re

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from tests.support.paths import ROOT

pytestmark = pytest.mark.once

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


class OwnPython(AsyncKernelManager):
    """Ignores the installed kernels, which leaves ipykernel's own: the Python that runs the tests."""

    def __init__(self, **options):
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def test_notebooks_are_found():
    assert NOTEBOOKS


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any(isinstance(node, ast.Assert) for cell in cells for node in ast.walk(ast.parse(cell.source)))

    # conftest.py's flags turn XLA's optimisation off, which is too slow for training.
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    client = NotebookClient(notebook, timeout=600, kernel_manager_class=OwnPython, coalesce_streams=True)
    client.execute(cwd=FOLDER, env=environment)

    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
    # A warning that jbs raises with a `stacklevel` names the cell that called it, and not a file of jbs.
    assert not re.search(r"(?m)^.*(/jbs(_kernels)?/(?!.*site-packages)|/ipykernel_\d+/).*Warning: ", stderr), stderr
