"""The public names: their types, their docstrings' examples, and the table that they are built from."""

import doctest
import os
import re
import subprocess
import sys
import typing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import grouped_fp8 as g8
from grouped_fp8 import _core
from grouped_fp8._formats import gates, table

PLANNING = {"Plan", "configs", "load_tuning", "override", "plan"}
DOCUMENTED = [name for name in g8.__all__ if name not in PLANNING | {"compat", "ActivationName", "RecipeName"}]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_example(name):
    names = {"g8": g8, "torch": torch}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(getattr(g8, name).__doc__, names, name, None, 0)
    )
    assert result.attempted and not result.failed


def test_the_layer_pages_examples():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / "layer.md").read_text(), re.S):
        exec(code, names)
    assert names["y"].isfinite().all()


def test_the_types_list_what_is_accepted():
    assert set(typing.get_args(g8.RecipeName)) == set(_core.RECIPES)
    assert set(typing.get_args(g8.ActivationName)) == set(gates.ACTIVATIONS)


PROGRAM = """
import torch
import grouped_fp8 as g8

x = torch.ones(4, 4)
g8.grouped_linear(x, g8.quantize_weight(x, "rowwise"), recipe=g8.Recipe("mxfp8", rounding="floor"))
g8.moe(g8.quantize(x, "mxfp8"), (x, x), x, x, x, activation=g8.Gate("gelu_tanh"), cache=g8.WeightCache())
g8.experts(x, x, x, [1, 4], activation=torch.relu)
g8.hf.enable
g8.grouped_linear(x, x, recipe="rowise")  # wrong
g8.grouped_lnear(x, x)  # wrong
g8.Recipe("mxfp8", rounding="ceil")  # wrong
g8.quantize(x, "rowwise", activation="swish")  # wrong
g8.moe(x, x, x, x, x, activation="swish")  # wrong
g8.Gate("swiglu")  # wrong
g8.GroupedLinear(1, 1, 1, recipe="mx")  # wrong
g8.to_blocked(x, groups_along="row")  # wrong
"""


def test_mypy_catches_misspellings(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # Without torch's own types, which would take a minute to read.
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--no-site-packages",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ]
    (tmp_path / "stubs").mkdir()
    (tmp_path / "stubs" / "grouped_fp8").symlink_to(Path(g8.__file__).parent)
    environment = {**os.environ, "MYPYPATH": "stubs"}
    report = subprocess.run([*command, "program.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"^program.py:(\d+): error", report.stdout, re.M)}
    assert found == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, report.stdout


@pytest.mark.parametrize("fields", [{"bits": 4, "element": torch.uint8}, {"granularity": "column"}])
def test_a_format_without_code_is_refused_by_name(monkeypatch, fields):
    q = g8.quantize_weight(torch.ones(2, 8, 32), "mxfp8")
    monkeypatch.setitem(table.FORMATS, "new", replace(table.MXFP8, name="new", **fields))
    monkeypatch.setitem(table.RECIPE_FORMATS, "mxfp8", (table.FORMATS["new"],) * 2)
    for call in (q.dequantize, lambda: q.to("meta"), lambda: g8.quantize_weight(torch.ones(2, 8, 32), "mxfp8")):
        with pytest.raises(NotImplementedError, match="the format 'new'"):
            call()
