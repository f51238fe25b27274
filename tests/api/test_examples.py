"""Every entry point has an example, and it runs. So does the notebook page."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import orcast

FUNCTIONS = [name for name in dir(orcast) if inspect.isfunction(getattr(orcast, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_example_passes(name, working_directory):
    [example] = doctest.DocTestFinder(recurse=False).find(getattr(orcast, name), globs={"orcast": orcast})
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed


def test_python_guide_runs(working_directory):
    matplotlib.use("Agg")
    page = (Path(__file__).parents[2] / "docs" / "guides" / "python.md").read_text()
    namespace = {}
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
    assert len(namespace["plot"].lines[0].get_xdata()) > 3
    assert "srcdoc" in namespace["report"]._repr_html_()


def test_library_has_no_process_wide_side_effects(working_directory):
    code = """
import gc, sys, orcast
assert not {"numpy", "pydantic", "pyarrow", "torch"} & set(sys.modules)
import torch
torch.set_num_threads(3)
before = gc.get_threshold(), sys.getswitchinterval()
assert orcast.replay("records.jsonl", "model", every=60).num_rows
assert (gc.get_threshold(), sys.getswitchinterval()) == before
assert torch.get_num_threads() == 3
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
