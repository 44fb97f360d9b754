"""Imports run one way. CONTRIBUTING.md lists the layers."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

import subgd_fast as sg

from ..helpers import ROOT

LAYERS = [
    *("errors", "extras", "sizes", "files", "progress", "forks", "precision", "ranks"),
    *("_cpu", "_cuda", "triton", "reference"),
    *("models", "backends", "storage", "checkpoints", "subspace", "preconditioners", "optim"),
    *("tasks", "engines", "fleet", "meta", "representation", "posterior", "prior", "diagnosis"),
    *("tables", "validation", "cli", "__main__"),
]
PACKAGE = "subgd_fast"
# Beside the public names, these layers may use only plumbing.
OPEN_TO = {
    "tables": ("tables", "errors", "files", "forks", "progress", "storage"),
    "validation": ("validation", "files", "tables"),
}


def read_sources():
    """By module. A package goes by the name of its __init__."""
    sources = {}
    for top, folder in (("subgd_fast", "subgd_fast"), ("kernels", "kernels/triton")):
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT / top).with_suffix("").parts
            sources[".".join([PACKAGE, *parts])] = file.read_text("utf-8")
    del sources[f"{PACKAGE}.__init__"]  # which offers every layer's public names, on first use
    return sources


def names_used(module, tree):
    """The full name of each thing that it takes from the package, and whether it does so at run
    time. Imports inside functions count, and so does `sg.name` after `import subgd_fast as sg`."""
    nodes = list(ast.walk(tree))
    guards = [n for n in nodes if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.unparse(n.test)]
    for_types = {node for guard in guards for line in guard.body for node in ast.walk(line)}
    imports = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    handles = {PACKAGE} | {alias.asname for alias in imports if alias.name == PACKAGE}
    for node in nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{source}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in handles:
            names = [f"{PACKAGE}.{node.attr}"]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [name.value for name in node.args[:1] if isinstance(name, ast.Constant)]
        yield from ((n, node not in for_types) for n in names if n.startswith(f"{PACKAGE}."))


def faults_of(sources):
    faults, needs = [], {module: set() for module in sources}
    for module, text in sources.items():
        own = module.split(".")[1]
        for name, at_run_time in names_used(module, ast.parse(text)):
            first = name.split(".")[1]
            if first.startswith("__") and first not in LAYERS:  # such as __version__
                continue
            target = f"{PACKAGE}.{sg._MODULE_OF[first]}" if first in sg._MODULE_OF else name
            layer = target.split(".")[1]
            if own not in LAYERS or layer not in LAYERS[: LAYERS.index(own) + 1]:
                faults.append(f"{module} uses {name}, which is in no layer above it")
            elif own in OPEN_TO and first not in (*sg._MODULE_OF, *OPEN_TO[own]):
                faults.append(f"{module} uses {name}, which is not public")
            parent = target.rpartition(".")[0]
            found = (target, f"{target}.__init__", parent, f"{parent}.__init__")
            if at_run_time:
                needs[module].update([each for each in found if each in sources][:1])
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        faults.append(f"a cycle: {' <- '.join(error.args[1])}")
    return faults


def test_imports_run_one_way():
    sources = read_sources()
    assert {f"{PACKAGE}.optim.subgd", f"{PACKAGE}.triton.step"} <= sources.keys()
    assert faults_of(sources) == []


@pytest.mark.parametrize(
    ("module", "text", "fault"),
    [
        ("subspace.a", "from ..fleet.tasks import Task", "no layer above"),
        ("subspace.a", "from .. import fleet", "no layer above"),
        ("subspace.a", "from .. import finetune", "no layer above"),
        ("subspace.a", "import subgd_fast.fleet.tasks", "no layer above"),
        ("subspace.a", "def f():\n from subgd_fast.fleet import tasks", "no layer above"),
        ("subspace.a", "import subgd_fast as sg\nsg.adapt", "no layer above"),
        ("subspace.a", "import_module('subgd_fast.cli.main')", "no layer above"),
        ("subspace.a", "if TYPE_CHECKING:\n from ..cli import main", "no layer above"),
        ("subspace.a", "from ..unlisted import x", "no layer above"),
        ("subspace.a", "from . import b", "a cycle"),
        ("subspace.a", "def f():\n from .b import x", "a cycle"),
        ("validation.a", "from ..subspace.b import x", "not public"),
        ("tables.a", "from ..subspace.b import x", "not public"),
        ("validation.a", "import subgd_fast as sg\nsg.subspace.b", "not public"),
    ],
)
def test_the_check_can_fail(module, text, fault):
    sources = {f"{PACKAGE}.subspace.b": "from .a import y", f"{PACKAGE}.{module}": text}
    (found,) = faults_of(sources)
    assert fault in found


_FACTORIES = "zeros|ones|empty|full|eye|tensor|as_tensor|arange|linspace|rand(n|int|perm)?"


def test_every_new_tensor_names_its_device():
    """Or torch.set_default_device would move the host's tables and buffers."""
    unplaced = [
        f"{module}: {ast.unparse(node)}"
        for module, text in read_sources().items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call)
        and re.fullmatch(rf"torch\.({_FACTORIES})", ast.unparse(node.func))
        and not any(keyword.arg in ("device", None) for keyword in node.keywords)
        and ".validation." not in module
    ]
    assert unplaced == []
