"""Files as users have stored them. They must open for ever: add new ones, never rewrite these."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import subgd_fast as sg

from ..helpers import DATA, OPTIMIZERS, assert_near, flat, mlp, not_the_base

EXPECTED = load_file(DATA / "expected_v1.safetensors")


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "float16", "int8"])
def test_subspace_version_1(storage):
    space = sg.Subspace.load(DATA / f"subspace_v1_{storage}.safetensors")
    assert torch.equal(space.basis(), EXPECTED[f"basis_{storage}"])
    assert torch.equal(space.mean_delta, EXPECTED["mean_delta"])
    assert_near(space.weights, EXPECTED["weights"], 1e-6)
    assert (space.rank, space.task_count, space.dtype) == (2, 7, getattr(torch, storage))
    assert space.names == [name for name, _ in mlp(5).named_parameters()]


@not_the_base
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_version_1(name, backend):
    saved = torch.load(DATA / "optimizer_state_v1.pt", weights_only=True)[name]
    model, space = mlp(5), sg.Subspace.load(DATA / "subspace_v1_int8.safetensors")
    model[0].bfloat16()
    model.load_state_dict(saved["model"])
    optimizer = OPTIMIZERS[name](model.named_parameters(), space, backend=backend)
    optimizer.load_state_dict(saved["optimizer"])
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert_near(flat(model), EXPECTED[f"next_weights_{name}"])


def test_the_optional_fields_of_subspace_version_1():
    """Sketched from the differences (2, 0, 0) and (0, 1, 0) of a tied weight."""
    space = sg.Subspace.load(DATA / "subspace_v1_extracted.safetensors")
    assert_near(space.basis(), torch.eye(3, 2))
    assert space.eigenvalues.tolist() == pytest.approx([2, 0.5])
    assert (space.method, space.error_bound) == ("sketch", 0)
    assert space.contents.layout.aliases == {"wte": ["head"]}
    assert dict(space.contents.growth) == pytest.approx({1: 1, 2: 0.8**-0.8 * 0.2**-0.2})


def test_the_held_out_record_of_subspace_version_1():
    """Of the differences (2, 0, 0), (1, 0, 0) and (0, 0, 1). Older files have none."""
    found = sg.diagnose(sg.Subspace.load(DATA / "subspace_v1_held_out.safetensors"))
    assert dict(found.held_out.by_rank)[2] == pytest.approx(5 / 6)
    assert sg.diagnose(sg.Subspace.load(DATA / "subspace_v1_int8.safetensors")).held_out is None


@pytest.mark.parametrize("kind", ["factored", "compressed", "per_tensor"])
def test_subspace_version_2(kind):
    """Of three adapters of `mlp(5)`, with LoRA on its layers 2 and 4, and its last bias whole."""
    space = sg.Subspace.load(DATA / f"subspace_v2_{kind}.safetensors")
    expected = load_file(DATA / "subspace_v2_expected.safetensors")
    for name in ("mean_delta", "weights"):
        assert_near(getattr(space, name), expected[f"{kind}.{name}"], 1e-6)
    assert_near(space.basis(), expected[f"{kind}.basis"], 1e-6)
    assert space.identity.encode() == bytes(expected[f"{kind}.identity"].tolist())


def test_fleet_version_1():
    arguments = mlp(5), sg.Subspace.load(DATA / "subspace_v1_float32.safetensors")
    expected = load_file(DATA / "fleet_v1_expected.safetensors")
    xs = [expected["inputs"]] * 3
    for kind in (sg.TaskModels, sg.SolvedModels):
        fleet = kind.load(DATA / "fleet_v1.safetensors", *arguments)
        assert_near(torch.stack(fleet.predict(xs)), expected["outputs"])
    assert_near(torch.stack(fleet.predict_std(xs)), expected["deviations"])


@pytest.mark.parametrize("version", [1, 2])
def test_representation(version):
    body = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    learned = sg.Representation.load(DATA / f"representation_v{version}.safetensors", body)
    expected = load_file(DATA / "representation_expected.safetensors")
    x = expected["inputs"]
    assert_near(torch.stack(learned.source_models.predict([x] * 3)), expected["outputs"])
    assert_near(learned.model()(x).detach(), expected["mean_outputs"])
    assert torch.equal(learned.losses, expected["losses"])
    assert torch.equal(learned.feature_moments, expected["feature_moments"])
    assert learned.optimizer == "adam"


def test_a_fleet_of_version_1_is_saved_again_and_says_what_it_lacks(tmp_path):
    arguments = mlp(5), sg.Subspace.load(DATA / "subspace_v1_float32.safetensors")
    old, xs = (
        sg.SolvedModels.load(DATA / "fleet_v1.safetensors", *arguments),
        [torch.ones(2, 3)] * 3,
    )
    old.save(tmp_path / "fleet", error_bars=True)
    new = sg.SolvedModels.load(tmp_path / "fleet", *arguments)
    torch.testing.assert_close(new.predict_std(xs), old.predict_std(xs), rtol=0, atol=0)
    with pytest.raises(sg.InputError, match="version 1 holds no samples"):
        new.update({"new": (xs[0], xs[0][:, :1])})


def test_fleet_version_2():
    model, space = mlp(5), sg.Subspace.load(DATA / "subspace_v1_float32.safetensors")
    expected = load_file(DATA / "fleet_v2_expected.safetensors")
    x = expected["inputs"]
    for name, kind, arguments in (
        ("solved", sg.SolvedModels, (model, space)),
        ("tuned", sg.TaskModels, (model,)),
        ("heads", sg.HeadModels, (model[:-1],)),
        ("refined", sg.TaskModels, (model, space)),
        ("linearized", sg.LinearizedModels, (model,)),
    ):
        fleet = kind.load(DATA / f"fleet_v2_{name}.safetensors", *arguments)
        assert fleet.names == ["a", "b"]
        assert_near(fleet.predict({"b": x})["b"], expected[name])
        if name == "solved":
            assert_near(fleet.predict_std({"b": x})["b"], expected["deviations"])
            fleet.update({"b": (x, x[:, :1]), "c": (x, x[:, 1:2])})
            assert_near(fleet.coefficients, expected["updated"], 1e-3)


@pytest.mark.parametrize(
    ("name", "field", "change", "load"),
    [
        ("subspace_v2_per_tensor", "subspace", lambda f: f.pop("growth"), sg.Subspace.load),
        (
            "fleet_v2_solved",
            "fleet",
            lambda f: f["solver"].update(noise=["x", 1, 1]),
            lambda path: sg.SolvedModels.load(
                path, mlp(5), sg.Subspace.load(DATA / "subspace_v1_float32.safetensors")
            ),
        ),
    ],
)
def test_fields_that_would_fail_only_later_are_refused_at_once(name, field, change, load, tmp_path):
    """Without the checksum, which a file of the first release lacks."""
    with safe_open(path := DATA / f"{name}.safetensors", "pt") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "checksum"}
    change(fields := json.loads(metadata[field]))
    save_file(load_file(path), tmp_path / "file", {**metadata, field: json.dumps(fields)})
    with pytest.raises(sg.InputError, match=r"damaged.*(growth|noise)"):
        load(tmp_path / "file")
