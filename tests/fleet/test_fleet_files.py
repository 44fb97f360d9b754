"""A task is r numbers: in a file, in a live model and as a state dict."""

import copy
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..helpers import (
    GPU_BACKENDS,
    assert_near,
    device_for,
    mlp,
    not_the_base,
    random_space,
    regression_tasks,
)


def weights_of(model):
    return torch.cat([param.detach().double().flatten() for param in model.parameters()])


def adapted(model, space, **options):
    return sg.adapt(model, space, regression_tasks((5, 6, 7)), mse_loss, 0.5, 5, **options)


@pytest.mark.parametrize(("storage", "engine"), [("float32", "native"), ("int8", "loop")])
def test_a_fleet_comes_back_as_it_was(storage, engine, tmp_path):
    model, xs = mlp(), [torch.randn(4, 3)] * 3
    space = random_space(model).to(storage)
    fleet = adapted(model, space, engine=engine)
    fleet.diverged = [1]
    fleet.save(tmp_path / "fleet")
    space.save(tmp_path / "space")
    assert (tmp_path / "fleet").stat().st_size < 700
    space = sg.Subspace.load(tmp_path / "space").reweight("uniform")  # the same directions
    loaded = sg.TaskModels.load(tmp_path / "fleet", model, space)
    for name in ("coefficients", "deltas", "steps"):
        assert torch.equal(getattr(loaded, name), getattr(fleet, name))
    with torch.inference_mode():
        assert all(map(torch.equal, loaded.predict(xs), fleet.predict(xs)))
    assert (loaded.engine, loaded.diverged) == (engine, [1])


def test_error_bars_are_saved_on_request(tmp_path):
    model, xs, file = mlp(), [torch.randn(4, 3)] * 3, tmp_path / "fleet"
    space, tasks = random_space(model), regression_tasks((2, 6, 30))
    fleet = sg.solve(model, space, tasks).calibrate(zip(tasks, tasks[::-1], strict=True))
    fleet.save(file)
    assert torch.equal(sg.TaskModels.load(file, model, space).deltas, fleet.deltas)
    with pytest.raises(sg.InputError, match="holds no error bars"):
        sg.SolvedModels.load(file, model, space)
    fleet.save(file, error_bars=True)
    loaded = sg.SolvedModels.load(file, model, space)
    assert all(map(torch.equal, loaded.predict_std(xs), fleet.predict_std(xs)))
    assert torch.equal(loaded.noise, fleet.noise)
    assert (loaded.calibration, loaded.unexplained) == (fleet.calibration, fleet.unexplained)
    with pytest.raises(sg.InputError, match="holds no samples"):
        loaded.update(tasks)


def test_files_that_do_not_fit(tmp_path):
    model, file = mlp(), tmp_path / "fleet"
    space = random_space(model)
    adapted(model, space).save(file)
    others = {"directions differ": random_space(model), "rank was 4": space.truncate(2)}
    for message, other in {**others, "storage was float32": space.to("int8")}.items():
        with pytest.raises(sg.InputError, match=f"another subspace: its {message}"):
            sg.TaskModels.load(file, model, other)
    with pytest.warns(sg.SubGDWarning) as caught:
        sg.TaskModels.load(file, mlp(seed=1), space)
    assert "was adapted from" in str(caught[-1].message)

    def refused(message):
        with pytest.raises(sg.InputError, match=message):
            sg.TaskModels.load(bad, model, space)

    bad, content = tmp_path / "bad", file.read_bytes()
    refused("There is no file")
    for length in (0, 20, len(content) - 1):
        bad.write_bytes(content[:length])
        refused("cut off")
    space.save(bad)
    refused("holds no fleet")
    with safe_open(file, "pt") as opened:
        tensors, metadata = load_file(file), opened.metadata()
    del metadata["checksum"]
    fields = json.loads(metadata["fleet"])
    for changed, other, message in [
        ({"coefficients": tensors["coefficients"] * torch.nan}, {}, "invalid coefficients"),
        ({"steps": tensors["steps"][:1]}, {}, "invalid steps"),
        ({}, {"format_version": "3"}, "Upgrade"),
        ({}, {"fleet": json.dumps({})}, "damaged"),
        ({}, {"fleet": json.dumps({**fields, "names": ["a", "a", "b"]})}, "invalid names"),
    ]:
        save_file({**tensors, **changed}, bad, {**metadata, **other})
        refused(message)
    with pytest.raises(sg.InputError, match="Pass it as `space`"):
        sg.TaskModels.load(file, model)
    for kind, message in ((sg.HeadModels, "no fitted heads"), (sg.LinearizedModels, "no linear")):
        with pytest.raises(sg.InputError, match=message):
            kind.load(file, model, space)
    adapted(model, None).save(file)
    with pytest.raises(sg.InputError, match="no such trainable parameter"):
        sg.TaskModels.load(file, mlp(5))


@not_the_base
@pytest.mark.parametrize("backend", ["reference", "cpu", *GPU_BACKENDS[:1]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_task_goes_into_a_live_model_and_out_again_exactly(backend, dtype):
    model = mlp()
    model[2].weight.data = model[2].weight.data.T.contiguous().T
    fleet = adapted(model, random_space(model).to("int8"))
    model.to(device_for(backend), dtype)[0].requires_grad_(False)  # as for serving
    base, addresses = weights_of(model), [param.data_ptr() for param in model.parameters()]
    with fleet.attach(model, backend=backend) as live:
        first = weights_of(live.put(0))
        for task in (1, -1, 0):
            expected = base + fleet.deltas[task].to(base)
            assert_near(weights_of(live.put(task)), expected, torch.finfo(dtype).eps)
        assert torch.equal(weights_of(model), first)
        assert not torch.equal(first, base)
        with pytest.raises(IndexError):
            live.put(3)
        assert live.task == 0
        assert torch.equal(weights_of(live.remove()), base)
        live.put(1)
    assert torch.equal(weights_of(model), base)
    assert [param.data_ptr() for param in model.parameters()] == addresses


def test_attaching_to_other_weights_warns_and_restores_those():
    fleet, other = adapted(mlp(), None), mlp(seed=1)
    before = weights_of(other)
    with pytest.warns(sg.SubGDWarning, match="not those that the fleet"):
        live = fleet.attach(other)
    assert_near(weights_of(live.put(2)), before + fleet.deltas[2])
    assert torch.equal(weights_of(live.remove()), before)
    with pytest.raises(sg.InputError, match="shape"):
        fleet.attach(mlp(5))


def test_state_dict():
    model = nn.Sequential(nn.BatchNorm1d(3).requires_grad_(False), mlp()).eval()
    fleet, fresh, x = adapted(model, random_space(model)), copy.deepcopy(model), torch.randn(4, 3)
    fresh.load_state_dict(fleet.state_dict(1))
    assert_near(fresh(x), fleet.predict([x] * 3)[1])
    assert not torch.equal(fresh(x), model(x))
