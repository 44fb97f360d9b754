"""The manual's examples do what their pages say, and its references lead somewhere.

| Kind of example | How it is tested |
|---|---|
| Python blocks | Run in order, then judged by the page's function in `OUTCOMES` |
| Those of distributed.md | Run under torchrun, by tests/on_ranks |
| `subgd` lines of large-models.md and tables.md | Run on small checkpoints and tables |
| Other shell lines | Parsed or looked up, by the program's function in `PROGRAMS` |
| Scripts in examples/ | Run on generated data: here, or in a test file of their own name |
| Signatures of interface.md | Compared with the code, by test_interface_page.py |
"""

import re
import runpy
import sys
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import save_file
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.cli.main import build_parser, main

from ..helpers import ROOT, assert_near, flat, mlp
from ..manual import (
    PAGES,
    anchors,
    blocks,
    commands,
    flags_of,
    languages,
    name_of,
    prose,
    spans,
    subcommands,
    text_of,
)

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def error_of(outputs, tasks):
    return mse_loss(torch.cat(list(outputs)), torch.cat([y for _, y in tasks])).item()


def gain_of(fleet, base, tasks):
    """The base's error over the fleet's."""
    inputs = [x for x, _ in tasks]
    return error_of(map(base, inputs), tasks) / error_of(fleet.predict(inputs), tasks)


def readme(page):
    errors = re.findall(r"error (\S+) before, (\S+) after", page.printed)
    assert [float(after) < float(before) / 10 for before, after in errors] == [True, True]
    assert "Adapting helps" in page.printed
    assert (abs(page.mean - page.y[605:]) < 3 * page.std).all()
    assert page.std.mean() < 0.25  # the noise is 0.1, and the sensors' offsets have a spread of 1

    table = page.table.assign(day=page.table.index % 20)
    for name, rows in (("known", table[:100]), ("new", table[600:605]), ("next", table[605:])):
        rows.to_csv(f"{name}.csv", index=False)
    assert [main(words[1:]) for words in commands(ROOT / "docs" / "tables.md")] == [0, 0, 0]
    assert len(Path("predicted.csv").read_text("utf-8").splitlines()) == 16


def guide(page):
    assert_near(flat(page.model), flat(page.first), 1e-4)
    page.model.load_state_dict(torch.load("base.pt"))
    inputs = [x for x, _ in page.queries]
    assert_near(torch.cat(page.fleet.predict(inputs)), torch.cat(page.predictions))
    assert gain_of(page.fleet, page.model, page.queries) > 10
    assert (page.named.names, page.named.diverged) == (["cell 7", "cell 8"], [])
    x, y = (torch.from_numpy(part).float()[[0, 1, 3, 4, 4, 5, 5]] for part in page.cells["cell 7"])
    repeated = sg.adapt(page.model, page.space, [(x, y)], mse_loss, page.best.lr, page.best.steps)
    assert_near(page.outputs[[0, 1, 3, 4, 4, 5, 5]], repeated.predict([x])[0], 1e-3)
    page.model.load_state_dict(torch.load("task-7.pt"))
    for outputs in (page.served, page.some[7], page.model(inputs[7])):
        assert_near(outputs, page.predictions[7])


def solve(page):
    inputs, targets = zip(*page.queries, strict=True)
    errors = torch.cat(page.fleet.predict(inputs)) - torch.cat(targets)
    assert (errors.abs() < 1.645 * torch.cat(page.fleet.predict_std(inputs))).float().mean() > 0.8
    assert (page.high - page.low).mean() < 1  # the tasks' own 90% range is over 3
    before, after = page.fleet.coefficients, page.served.coefficients
    assert page.served.names == [*range(18), "cell 8"]
    assert torch.equal(after[1:-1], before[3:])
    assert not torch.equal(after[0], before[0])
    assert page.served.calibration == page.fleet.calibration
    assert 0 < page.error_bars.mean() < 0.5


def prior(page):
    assert page.printed.startswith("{'learned prior': 0.0")
    assert gain_of(page.fleet, page.prior.model, page.queries) > 10


def diagnose(page):
    assert page.printed.startswith("Yes: the tasks differ in a few shared ways")
    losses = page.found.measurement.losses
    assert losses["SubGD"] < min(losses["unadapted"], losses["mean difference"])
    assert imread("diagnosis.png").std() > 0.03


def engines(page):
    assert (page.fleet.engine, page.space.engine, page.fleet.diverged) == ("native", "native", [])
    assert page.fleet.coefficients.norm(dim=1).all()


def meta_learning(page):
    assert not torch.equal(flat(page.base), flat(page.model))
    assert gain_of(page.tuned, page.model, page.tasks) > 10
    assert page.fleet.deltas.norm(dim=1).all()
    assert page.fleet.coefficients is None


def representation(page):
    assert [tuple(outputs.shape) for outputs in page.outputs] == [(10, 1)] * 3
    assert page.diversity > 0.3
    assert page.coverage.shape == (3,)
    assert page.refined.names == list(page.larger)
    assert gain_of(page.refined, page.learned.model(), page.larger.values()) > 10


def large_models(page):
    assert page.printed.startswith("exact because")
    assert page.optimizer.subspace.task_count == 6
    assert (page.space.task_count, page.space.rank, page.space.method) == (55, 4, "sketch")


def adapters(page):
    assert (page.space.form, page.fleet.engine, page.error) == ("factored", "shared", 0)
    query = page.language(3)
    assert_near(
        page.served(**query).logits.detach(),
        page.fleet.predict({"irish": query})["irish"].logits,
        1e-4,
    )
    assert page.served(**query).loss < page.model(**query).loss


def training_stacks(page):
    assert Path("stopped/optimizer.bin").exists()
    assert all("lora" in name for name in page.adapters.names)
    assert not torch.equal(page.trained(page.trainer.model), page.trained(page.with_adapters()))
    moved, V = flat(page.model) - flat(page.base()), page.space.basis().double()
    assert moved.any()
    assert_near(V @ (V.T @ moved), moved, 1e-2)  # by the compiled step
    assert page.outputs.loss < page.base().eval()(**page.few["irish"]).loss
    assert_near(page.outputs.logits, page.fleet.model("irish")(**page.few["irish"]).logits.detach())
    assert all(param.grad.any() for param in page.net.parameters())


OUTCOMES = {
    "README.md": readme,
    "docs/guide.md": guide,
    "docs/solve.md": solve,
    "docs/prior.md": prior,
    "docs/diagnose.md": diagnose,
    "docs/engines.md": engines,
    "docs/meta-learning.md": meta_learning,
    "docs/representation.md": representation,
    "docs/large-models.md": large_models,
    "docs/adapters.md": adapters,
    "docs/training-stacks.md": training_stacks,
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_python_blocks(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for number, code in enumerate(blocks(ROOT / name, "python"), start=1):
        if name == "README.md":  # each of its ways in stands alone
            names = {"__name__": "example"}
        exec(compile(code, f"{name}, block {number}", "exec"), names)
    OUTCOMES[name](SimpleNamespace(**names, printed=capsys.readouterr().out))


@every_page
def test_no_block_goes_untested(page):
    tested = {"sh"}
    if name_of(page) in (*OUTCOMES, "docs/distributed.md"):
        tested.add("python")
    if page.name == "interface.md":
        tested.add("text")
    assert languages(page) <= tested
    assert "```" not in prose(page)


def test_no_docstring_has_an_example():
    """None would be run. Examples belong in the manual."""
    assert not [file for file in ROOT.glob("subgd_fast/**/*.py") if ">>>" in text_of(file)]


def test_the_commands_for_large_models(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = mlp().state_dict()
    for folder in ("base", "runs/new", *(f"runs/site-{index}" for index in range(16))):
        Path(folder).mkdir(parents=True)
        weights = {n: p + (folder != "base") * torch.randn_like(p) for n, p in base.items()}
        save_file(weights, f"{folder}/model.safetensors")
    for _, *arguments in commands(ROOT / "docs" / "large-models.md"):
        assert main(arguments) == 0
        assert Path("sites.safetensors").exists() != ("--dry-run" in arguments)
    assert re.search(r"will it help +no", capsys.readouterr().out)  # these sites share nothing
    space = sg.Subspace.load("sites.safetensors")
    assert (space.task_count, space.rank, space.dtype) == (17, 16, torch.int8)
    assert imread("sites.safetensors.png").std() > 0.03


def check_subgd(arguments):
    build_parser().parse_args(arguments)


def check_make(arguments):
    targets = re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE)
    assert {word for word in arguments if "=" not in word} <= set(targets)


def check_python(arguments):
    if arguments[:2] == ["-m", "subgd_fast"]:
        check_subgd(arguments[2:])
    else:
        assert find_spec(arguments[1]) if arguments[0] == "-m" else (ROOT / arguments[0]).is_file()


def check_pytest(arguments):
    assert (ROOT / arguments[0]).exists()


def check_torchrun(arguments):
    from torch.distributed.run import parse_args

    parsed = parse_args(arguments)
    check_python(["-m"] * parsed.module + [parsed.training_script, *parsed.training_script_args])


PROGRAMS = {
    "subgd": check_subgd,
    "make": check_make,
    "python": check_python,
    "pytest": check_pytest,
    "torchrun": check_torchrun,
}


@every_page
def test_the_shell_blocks_parse(page):
    for words in commands(page):
        while re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        program = Path(words[0]).name
        assert program in PROGRAMS, f"Nothing checks `{program}` lines. Add that to PROGRAMS."
        PROGRAMS[program](words[1:])


@pytest.mark.parametrize("script", ["rivers.py", "camera_drift.py"])
def test_a_script_starts_and_refuses_an_empty_folder(script, tmp_path, monkeypatch, capsys):
    usage = next(
        line for line in text_of(ROOT / "examples" / script).splitlines() if script in line
    )
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [script, *[str(tmp_path)] * usage.count("_FOLDER")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert re.fullmatch(rf"error: .*{re.escape(str(tmp_path))}.*\n", capsys.readouterr().err)


def test_the_languages_script_shows_its_help(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["languages.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "languages.py"), run_name="__main__")
    assert re.match(r"usage: languages\.py .*texts\n", capsys.readouterr().out)


def test_the_rivers_script_on_generated_basins(capsys):
    """Each basin has a level of its own, which five measurements reveal."""
    basins = [(x, x[:, :1].tanh() + torch.randn(())) for x in torch.randn(9, 320, 2)]
    runpy.run_path(str(ROOT / "examples" / "rivers.py"))["compare"](basins)
    rows = [list(map(float, line.split())) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [shots for shots, *_ in rows] == [5, 20]
    assert all(max(sgd, subgd) < unadapted / 4 for _, unadapted, sgd, subgd in rows)


def test_the_other_files_in_examples_are_modules_that_import():
    scripts = {"rivers.py", "camera_drift.py", "languages.py"}
    for file in ROOT.glob("examples/*.py"):
        assert ("__main__" in text_of(file)) == (file.name in scripts)
        if file.name not in scripts:
            runpy.run_path(str(file))


@every_page
def test_the_links(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    table = text_of(ROOT / "README.md").partition("## Manual")[2]
    assert set(re.findall(r"docs/[\w-]+\.md", table)) == set(map(name_of, ROOT.glob("docs/*.md")))


@every_page
def test_the_names_files_and_commands_in_the_prose_exist(page):
    folders = "|".join(file.name for root in (ROOT, ROOT / "subgd_fast") for file in root.iterdir())
    ours = rf"(?<![\w/])(?:{folders})/[\w/]+\.(?:py|h|cpp)\b"
    parsers = subcommands(build_parser())
    for span in spans(prose(page)):
        program, *words = span.split()
        if name := re.match(r"sg\.([\w.]+)", span):
            reduce(getattr, name[1].split("."), sg)
        for path in re.findall(ours, span):
            assert (ROOT / path).exists() or (ROOT / "subgd_fast" / path).exists(), span
        if program == "make":
            check_make(words)
        if program == "subgd" and words and words[0][0] != "-":
            assert set(re.findall(r"--[\w-]+", span)) <= flags_of(parsers[words[0]]), span
