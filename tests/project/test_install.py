"""From the sources to a program that runs elsewhere, on machines that lack one thing or another."""

import json
import os
import re
import shutil
import sys
import sysconfig
import tarfile
import venv
import zipfile
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ..helpers import ROOT
from ..processes import PATH, attempt, python, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="hides Linux's programs")

EXTENSION = f"subgd_fast/_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
COMPILERS = "*++*", "*gcc*", "cc", "clang*", "nvcc"
PIP = sys.executable, "-m", "pip"
# Without isolation, a build takes its tools from this environment instead of fetching them.
QUICK_WHEEL = *PIP, "wheel", "--no-deps", "--no-cache-dir", "--no-build-isolation"


def machine_without(programs, folder):
    """Variables under which there are no such programs, and no switch is set."""
    (folder / "bin").mkdir()
    for place in PATH.split(os.pathsep):
        for program in Path(place).glob("*"):
            link = folder / "bin" / program.name
            if not (link.is_symlink() or any(fnmatch(program.name, name) for name in programs)):
                link.symlink_to(program.absolute())
    unset = "CXX", "CUDACXX", "CUDA_PATH", "PYTHONPATH", "SUBGD_CUDA", "SUBGD_REFERENCE_ONLY"
    return {"PATH": str(folder / "bin"), **dict.fromkeys(unset, "")}


def needed_by(requirements, found):
    """Adds the installed packages that these require. Torch's CUDA builds would bring Triton."""
    for requirement in map(Requirement, requirements or []):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and requirement.name not in {*found, "triton"}:
            found[requirement.name] = metadata.distribution(requirement.name)
            needed_by(found[requirement.name].requires, found)
    return found


def installed(wheel, folder):
    """The programs of a new environment with the wheel, and links to just what it requires."""
    venv.create(folder, symlinks=True)
    run(*PIP, "--python", folder / "bin" / "python", "install", "--no-deps", "--no-index", wheel)
    (packages,) = folder.glob("lib/*/site-packages")
    (ours,) = metadata.distributions(path=[str(packages)])
    for package in needed_by(ours.requires, {}).values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return folder / "bin"


def subgd(programs, *arguments):
    elsewhere = {"cwd": programs.parent, "PYTHONPATH": "", "TRITON_INTERPRET": "1"}
    return json.loads(run(programs / "subgd", "--json", *arguments, **elsewhere))


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def sources(*patterns):
    return {str(file.relative_to(ROOT)) for pattern in patterns for file in ROOT.glob(pattern)}


PYTHON_FILES = sources("subgd_fast/**/*.py", "subgd_fast/*.pyi", "kernels/triton/*.py")
PYTHON_FILES.add("subgd_fast/py.typed")
PACKAGE = {name.replace("kernels/", "subgd_fast/", 1) for name in PYTHON_FILES}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree, with the extensions and bytecode that lie about in it."""
    folder = tmp_path_factory.mktemp("checkout") / "subgd_fast"
    left_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", "build", "*.egg-info")
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)


@pytest.fixture(scope="module")
def sdist(checkout):
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=checkout)
    (file,) = (checkout / "dist").glob("*.tar.gz")
    return file


def test_the_sdist_holds_the_sources_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.split("/", 1)[1] for member in archive if member.isfile()}
    generated = {"PKG-INFO", "setup.cfg", *(name for name in names if ".egg-info/" in name)}
    build = "setup.py", "pyproject.toml", "MANIFEST.in", "CMakeLists.txt", "README.md"
    assert names - generated == PYTHON_FILES | sources(*build, "csrc/**/*.*", "kernels/cuda/*")


NATIVE_STEP = """
import torch, subgd_fast as sg
tasks, loss = [(torch.ones(3, 2), torch.ones(3, 1))], torch.nn.MSELoss()
assert sg.finetune(torch.nn.Linear(2, 1), tasks, loss, 2, engine="native").deltas.any()
"""


@pytest.mark.parametrize("optimized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sdists_wheel_runs_without_nvcc_and_triton(optimized, sdist, tmp_path):
    machine = machine_without(["nvcc"], tmp_path)
    if not optimized:  # `make setup` has tried that, which takes several times as long
        machine["CMAKE_BUILD_TYPE"] = "None"
    run(*PIP, "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path, **machine)
    (wheel,) = tmp_path.glob("*.whl")
    assert files_in(wheel) == {*PACKAGE, EXTENSION}

    programs = installed(wheel, tmp_path / "venv")
    backends = subgd(programs, "info")["backends"]
    assert "Triton is not installed" in backends["triton"]["reason"]
    assert "nvcc" in backends["cuda"]["reason"]
    if not optimized:
        run(programs / "python", "-c", NATIVE_STEP, cwd=tmp_path, PYTHONPATH="")
        return
    report = subgd(programs, "demo")
    error = {row["method"]: row["mean"] for row in report["rows"] if row["shots"] == 5}
    assert report["backend"] == "cpu"
    assert 3 * error["SubGD"] < error["SGD"]
    assert (programs.parent / report["picture"]).is_file()


@pytest.mark.parametrize("missing", [COMPILERS, ["*make"]], ids=["compiler", "make"])
def test_a_build_that_lacks_a_tool_names_the_switch(missing, sdist, tmp_path):
    done = attempt(*QUICK_WHEEL, sdist, cwd=tmp_path, **machine_without(missing, tmp_path))
    assert done.returncode != 0
    assert "set SUBGD_REFERENCE_ONLY=1" in done.stdout + done.stderr
    assert not list(tmp_path.glob("*.whl"))


ONE_STEP = """
import torch, subgd_fast as sg
model = torch.nn.Linear(2, 1, bias=False)
space = sg.Subspace.from_deltas(torch.tensor([[1.0, 0.0]]), model)
model.weight.grad, before = torch.ones(1, 2), model.weight.detach().clone()
sg.SubGD(model.named_parameters(), space, lr=0.5).step()
torch.testing.assert_close(model.weight - before, torch.tensor([[-0.5, 0.0]]))
"""


def test_the_reference_alone_from_a_git_url_without_a_compiler(checkout, tmp_path):
    """`make test-torch` installs the kernels too from such a URL."""
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.org"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        run("git", *identity, *command, cwd=checkout)
    machine = {**machine_without(COMPILERS, tmp_path), "SUBGD_REFERENCE_ONLY": "1"}
    run(*QUICK_WHEEL, f"git+{checkout.as_uri()}", cwd=tmp_path, **machine)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert files_in(wheel) == PACKAGE

    programs = installed(wheel, tmp_path / "venv")
    assert "reference-only install" in subgd(programs, "info")["backends"]["cpu"]["reason"]
    done = attempt(programs / "python", "-c", ONE_STEP, cwd=tmp_path, **machine)
    assert done.returncode == 0, done.stderr
    assert "Using the slower reference back end" in done.stderr

    remedy = r"This needs \w+, which is not installed. Run: pip install 'subgd_fast\[tables\]'\n"
    done = attempt(programs / "subgd", "predict", "model", "table", cwd=tmp_path, **machine)
    assert re.fullmatch(f"subgd: error: {remedy}", done.stderr)
    code = "import subgd_fast as sg; sg.FewShotRegressor"
    assert re.search(
        remedy, attempt(programs / "python", "-c", code, cwd=tmp_path, **machine).stderr
    )
