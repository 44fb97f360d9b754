"""The manual's examples run, and imports run one way."""

import ast
import re
from importlib.util import resolve_name

import pytest

from .helpers import ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]
LAYERS = [
    *("errors", "sizes", "files", "progress", "_cpu", "triton", "reference", "models", "backends"),
    *("checkpoints", "subspace", "preconditioners", "optim", "fleet", "meta"),
    *("posterior", "diagnosis", "validation", "cli", "__main__"),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert names["space"].rank > 0


def test_each_layer_imports_only_from_those_above_it():
    for file in set(ROOT.glob("subgd_fast/**/*.py")) - {ROOT / "subgd_fast" / "__init__.py"}:
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for layer in target.split(".")[1:2]:
                    assert LAYERS.index(layer) <= LAYERS.index(parts[1]), f"{file} imports {target}"
