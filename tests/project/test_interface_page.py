"""docs/interface.md has the names, signatures, members, flags and variables that the code has."""

import ast
import dataclasses
import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.cli.main import build_parser
from subgd_fast.meta.training import Settings
from subgd_fast.subspace.planning import Options

from ..helpers import ROOT
from ..manual import blocks, flags_of, prose, spans, subcommands, text_of

PAGE = ROOT / "docs" / "interface.md"
SECTIONS = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#|\Z)", prose(PAGE), re.DOTALL | re.MULTILINE))
SIGNATURES = re.findall(
    r"^sg\.([\w.]+)(\(.*?\))(?: -> (\w+))?$",
    "".join(blocks(PAGE, "text")),
    re.DOTALL | re.MULTILINE,
)
CLASSES = {name: title for title in SECTIONS for name in spans(title)}
TORCHS_OWN = {*dir(torch.optim.Optimizer), "param_groups", "state", "defaults", "training"}


def first_column(title):
    cells = re.findall(r"^\|([^|]*)\|", SECTIONS[title], re.MULTILINE)
    return [span for cell in cells for span in spans(cell)]


def arguments_of(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def as_written(signature):
    names = {"torch": torch, "nn": nn, "mse_loss": mse_loss}
    return arguments_of(eval(f"(lambda {signature[1:-1]}: None)", names))


@pytest.mark.parametrize(
    ("name", "signature", "result"), SIGNATURES, ids=[s[0] for s in SIGNATURES]
)
def test_a_signature(name, signature, result):
    function = eval(f"sg.{name}")
    assert as_written(signature) == arguments_of(function)
    if result:
        returned = inspect.signature(function).return_annotation
        assert getattr(returned, "__name__", returned) == result


def test_every_name_is_there():
    errors = [span.removeprefix("sg.") for span in first_column("Errors")]
    assert {*(name.split(".")[0] for name, *_ in SIGNATURES), *CLASSES, *errors} == set(
        sg._MODULE_OF
    )
    assert {name for name in dir(sg) if name[0] != "_"} == set(sg.__all__)
    for name, base in re.findall(r"^\| `sg\.(\w+)` \| `(\w+)`", SECTIONS["Errors"], re.MULTILINE):
        assert base in [parent.__name__ for parent in getattr(sg, name).__bases__]


def test_every_name_and_method_has_a_docstring():
    for name in sg._MODULE_OF:
        found = getattr(sg, name)
        assert found.__doc__, name
        for member in members_of(found) if inspect.isclass(found) else ():
            if inspect.isroutine(method := getattr(found, member, None)):
                assert inspect.getdoc(method), f"{name}.{member}"


def test_type_checkers_see_the_same_names():
    source = text_of(ROOT / "subgd_fast" / "__init__.py")
    imports = ast.walk(ast.parse(source[source.index("if TYPE_CHECKING:") :]))
    seen = {n.names[0].name: n.module for n in imports if isinstance(n, ast.ImportFrom)}
    assert seen == sg._MODULE_OF


def members_of(cls):
    """Its methods, properties and fields, and the attributes that its docstring names."""
    found = {name for part in cls.__mro__ if "subgd" in part.__module__ for name in vars(part)}
    if dataclasses.is_dataclass(cls):
        found |= {field.name for field in dataclasses.fields(cls)}
    attributes = inspect.cleandoc(cls.__doc__).partition("Attributes:\n")[2]
    for names in re.findall(r"^ {4}(\w[\w, ]*):", attributes, re.MULTILINE):
        found.update(names.split(", "))
    if issubclass(cls, nn.Module | torch.optim.Optimizer):
        found -= TORCHS_OWN | set(dir(nn.Module))
    found = {name for name in found if not re.fullmatch(r"set_\w+_request", name)}  # sklearn's
    return {name for name in found if name[0] != "_"}


@pytest.mark.parametrize("name", CLASSES)
def test_the_members(name):
    cls = getattr(sg, name)
    listed = dict(re.fullmatch(r"\.(\w+)(.*)", s).groups() for s in first_column(CLASSES[name]))
    for member, signature in listed.items():
        if inspect.isfunction(found := getattr(cls, member, None)) or inspect.ismethod(found):
            assert as_written(signature) == arguments_of(found), member
        else:
            assert not signature, member
            assert member in members_of(cls) or f"self.{member}" in inspect.getsource(cls)
    constructors = {full.split(".")[1] for full, *_ in SIGNATURES if full.startswith(f"{name}.")}
    parents = [part for part in cls.__mro__[1:] if part.__name__ in CLASSES]
    inherited = {member for parent in parents for member in members_of(parent)}
    assert members_of(cls) - inherited <= {*listed, *constructors}


@pytest.mark.parametrize(
    ("title", "options"), [("Subspaces", Options), ("Meta-learning", Settings)]
)
def test_the_options(title, options):
    written = as_written(f"({', '.join(first_column(title))})")
    defaults = {f.name: f.default for f in dataclasses.fields(options) if f.name != "rank"}
    assert {name: default for name, _, default in written} == defaults


def test_the_commands_and_their_flags():
    top = build_parser()
    parsers = {"": top, **subcommands(top)}
    rows = re.findall(
        r"^\| `subgd ?(\w*).*? \|(.*)\|(.*)\|$", SECTIONS["Command line"], re.MULTILINE
    )
    assert [name for name, *_ in rows] == list(parsers)
    for name, job, flags in rows:
        written = {span.split()[0] for span in spans(flags) if span[0] == "-"}
        assert written == flags_of(parsers[name]) - ({"-h", "--help", "--json"} if name else {"-h"})
        for action in parsers[name]._actions if name else ():
            assert action.option_strings or set(spans(job)) == set(action.choices or ())


def test_the_environment_variables():
    sources = "".join(map(text_of, [ROOT / "setup.py", *ROOT.glob("subgd_fast/**/*.py")]))
    listed = set(first_column("Environment variables"))
    assert set(re.findall(r"""(?:environ\.get\(|environ\[|getenv\()["'](\w+)""", sources)) <= listed
    assert {name for name in listed if not re.search(f"[\"']{name}[\"']", sources)} == {
        "OMP_NUM_THREADS"  # torch reads it
    }
