import math
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import subgd_fast as sg

from ..helpers import ROOT

sys.path.insert(0, str(ROOT / "examples"))
import camera_drift
import resnet18
from camera_drift import Camera

SMALL = camera_drift.Sizes(
    training_cameras=3, tuning_cameras=2, test_cameras=3, finetune_steps=3, rank=2, max_steps=2
)


@pytest.fixture(autouse=True)
def _small(monkeypatch, one_thread):
    monkeypatch.setattr(camera_drift, "PIXELS", 16)


def write_images(folder, count=10):
    """Noisy red, green and blue squares."""
    for channel, name in enumerate(["a_red", "b_green", "c_blue"]):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = torch.randint(0, 100, (12, 12, 3), dtype=torch.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels.numpy()).save(folder / name / f"{index}.png")
    return folder


def stand_in():
    """A narrow ResNet-18, with statistics that keep its random features alive."""
    model = resnet18.ResNet18(width=4)
    with torch.no_grad():
        for _ in range(20):
            model(torch.rand(16, 3, 1, 1).expand(-1, -1, 16, 16))
    return model.eval()


def test_the_network_has_the_published_layout(tmp_path):
    model = resnet18.ResNet18().eval()
    state = model.state_dict()
    assert sum(p.numel() for p in model.parameters()) == 11_689_512
    assert len(state) == 122
    assert state["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)

    save_file(state, tmp_path / "weights.safetensors")
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(resnet18.pretrained(tmp_path / "weights.safetensors")(images), model(images))


def test_a_camera_scales_each_channel_and_saturates():
    grey = torch.full((1, 3, 8, 8), 0.4)
    for blur in (0, 2):  # which must not darken the border
        seen = Camera(gain=2, cast=(0.5, 1, 1.5), blur=blur)(grey)
        torch.testing.assert_close(seen, torch.tensor([0.4, 0.8, 1]).view(3, 1, 1).expand_as(grey))


def test_a_camera_spreads_a_point_by_its_blur():
    point = torch.zeros(1, 3, 21, 21)
    point[0, 0, 10, 10] = 1
    seen = Camera(gain=1, cast=(1, 1, 1), blur=1.5)(point)[0]
    assert float(seen[0].sum()) == pytest.approx(1)
    assert not seen[1:].any()
    variance = seen[0].sum(dim=0) @ torch.arange(-10.0, 11) ** 2
    assert math.sqrt(variance) == pytest.approx(1.5, rel=0.01)


def test_an_episode_is_labelled_by_folder_and_repeats_no_image(tmp_path):
    images = camera_drift.read_images(write_images(tmp_path))
    support, query = camera_drift.episode(Camera(1, (1, 1, 1), 0), images, 4)
    assert support[1].tolist() == [0, 1, 2]
    x, y = (torch.cat(part) for part in zip(support, query, strict=True))
    assert x.unique(dim=0).shape == (15, 3, 16, 16)
    assert torch.equal(x.mean(dim=(2, 3)).argmax(dim=1), y)


def test_too_few_images_are_refused(tmp_path):
    for folder in (tmp_path, write_images(tmp_path / "few", count=9)):
        with pytest.raises(ValueError, match="ten or more images"):
            camera_drift.read_images(folder)


def test_the_mean_difference_gives_the_average_checkpoint(tmp_path):
    model, task = stand_in(), camera_drift.labelled(torch.rand(4, 3, 3, 16, 16))
    cameras = [Camera.random() for _ in range(3)]
    base_file, files = camera_drift.write_checkpoints(model, task, cameras, 2, tmp_path)
    space = sg.Subspace.from_checkpoints(base_file, files, rank=2)
    shifted, states = camera_drift.plus_mean_difference(model, space), list(map(load_file, files))
    assert not torch.allclose(shifted.conv1.weight, model.conv1.weight)
    for name, value in shifted.named_parameters():
        torch.testing.assert_close(value, sum(state[name] for state in states) / 3)


def test_the_comparison_runs_and_resumes(tmp_path, capsys, monkeypatch):
    for rates in ("SGD_RATES", "SUBGD_RATES", "PER_TENSOR_RATES"):
        monkeypatch.setattr(camera_drift, rates, (1e-3, 1e-1))  # for the stand-in
    images, work = camera_drift.read_images(write_images(tmp_path / "images")), tmp_path / "work"

    def run(sizes):
        torch.manual_seed(0)
        return camera_drift.compare(stand_in(), images, work, sizes)

    first = run(SMALL)
    table = capsys.readouterr().out
    assert len(first) == 8
    for name, scores in first.items():
        assert scores.shape == (3, 2)
        assert f"{name:26} {scores[:, 0].mean():6.3f} ±" in table
    assert first["unadapted"][:, 1].mean() > 50  # chance is 33
    assert not torch.equal(first["SubGD"], first["unadapted"])

    lost, *kept = sorted(work.glob("*/camera*.safetensors"))
    lost.unlink()
    written = [file.stat().st_mtime_ns for file in kept]
    torch.testing.assert_close(run(SMALL), first)
    assert [file.stat().st_mtime_ns for file in kept] == written

    run(replace(SMALL, finetune_steps=1))
    assert len(list(work.iterdir())) == 2  # other settings do not reuse those checkpoints
