"""Adapts a pretrained ResNet-18 to cameras that it has never seen, from one image per class.

    python examples/camera_drift.py IMAGE_FOLDER WORK_FOLDER

IMAGE_FOLDER holds one folder of images per class; the first ten classes are used. A task is one
simulated camera, with its own gain, colour cast and blur. WORK_FOLDER receives 1.1 GB of
checkpoints, and a second run reuses them. Downloading the weights needs huggingface_hub.
"""

import argparse
import copy
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import resnet18
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import conv2d, cross_entropy, pad

import subgd_fast as sg

Task = tuple[Tensor, Tensor]
Episode = tuple[Task, Task]

CLASSES, PIXELS = 10, 64
FINETUNE_LR, FINETUNE_BATCH = 3e-4, 25
# Two decades each, placed by a trial on the tuning cameras. SubGD's weights sum to 1 at most, and
# its directions hold little of the curvature, so its rates are far larger.
SGD_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
SUBGD_RATES = (1, 3, 10, 30, 100)
PER_TENSOR_RATES = (30, 100, 300, 1000, 3000)  # the same sum is spread over more directions


@dataclass(frozen=True)
class Sizes:
    training_cameras: int = 24
    tuning_cameras: int = 8
    test_cameras: int = 16
    finetune_steps: int = 30
    rank: int = 16
    max_steps: int = 15


@dataclass(frozen=True)
class Camera:
    gain: float
    cast: tuple[float, ...]  # a factor each for red, green and blue
    blur: float  # a Gaussian's standard deviation, in pixels

    @classmethod
    def random(cls) -> "Camera":
        gain, *cast = (2 ** (torch.tensor([1, 0.5, 0.5, 0.5]) * (2 * torch.rand(4) - 1))).tolist()
        return cls(gain, tuple(cast), blur=2.5 * torch.rand(()).item())

    def __call__(self, images: Tensor) -> Tensor:
        if radius := math.ceil(3 * self.blur):
            bell = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1) / self.blur) ** 2, dim=0)
            kernel = bell.outer(bell).expand(3, 1, -1, -1)
            images = conv2d(pad(images, [radius] * 4, mode="replicate"), kernel, groups=3)
        exposed = self.gain * torch.tensor(self.cast).view(3, 1, 1) * images
        return exposed.clamp(max=1)  # the sensor saturates


def read_images(folder: Path) -> Tensor:
    """[images per class, classes, 3, PIXELS, PIXELS], shuffled. Every class gives equally many."""
    suffixes = (".png", ".jpg", ".jpeg")
    classes = [
        sorted(file for file in path.iterdir() if file.suffix.lower() in suffixes)
        for path in sorted(folder.iterdir())
        if path.is_dir()
    ][:CLASSES]
    if len(classes) < 2 or (count := min(50, *map(len, classes))) < 10:
        raise ValueError(f"{folder} must hold two or more folders, each of ten or more images.")

    def read(file: Path) -> Tensor:
        with Image.open(file) as image:
            pixels = np.array(image.convert("RGB").resize((PIXELS, PIXELS)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255

    chosen = ([files[i] for i in torch.randperm(len(files))[:count]] for files in classes)
    return torch.stack([torch.stack([read(file) for file in files]) for files in chosen], dim=1)


def labelled(images: Tensor) -> Task:
    return images.flatten(0, 1), torch.arange(images.shape[1]).repeat(len(images))


def episode(camera: Camera, images: Tensor, queries_per_class: int) -> Episode:
    """One image per class to adapt on, and other images to be scored on."""
    x, y = labelled(images[torch.randperm(len(images))[: 1 + queries_per_class]])
    x, shots = camera(x), images.shape[1]
    return (x[:shots], y[:shots]), (x[shots:], y[shots:])


def fit_head(model: resnet18.ResNet18, x: Tensor, y: Tensor) -> None:
    """Replaces the last layer by a logistic regression on the features of clean images."""
    with torch.no_grad():
        features = model.features(x)
    head = model.fc = nn.Linear(features.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.Adam(head.parameters(), lr=1e-2, weight_decay=1e-2)
    for _ in range(500):
        optimizer.zero_grad()
        cross_entropy(head(features), y).backward()
        optimizer.step()


def save(model: nn.Module, file: Path) -> None:
    # Renamed once complete, so that an interrupted run leaves no half checkpoint to resume from.
    save_file(model.state_dict(), partial := file.with_suffix(".partial"))
    partial.replace(file)


def write_checkpoints(
    model: resnet18.ResNet18, task: Task, cameras: list[Camera], steps: int, work: Path
) -> tuple[Path, list[Path]]:
    """Turns `model` into the base, and saves it and one fine-tuned copy per camera."""
    x, y = task
    # Other images, cameras or settings get a folder of their own, and never meet stale files.
    recipe = repr((cameras, steps, FINETUNE_LR, FINETUNE_BATCH)).encode()
    folder = work / f"{zlib.crc32(x.numpy().tobytes() + recipe):08x}"
    folder.mkdir(parents=True, exist_ok=True)

    fit_head(model, x, y)
    if not (base_file := folder / "base.safetensors").exists():
        save(model, base_file)
    model.load_state_dict(load_file(base_file))  # the very base that earlier runs started from

    files = [folder / f"camera{index:02d}.safetensors" for index in range(len(cameras))]
    for index, (camera, file) in enumerate(zip(cameras, files, strict=True)):
        if not file.exists():
            tuned = sg.finetune(
                model,
                [(camera(x), y)],
                cross_entropy,
                steps,
                FINETUNE_LR,
                FINETUNE_BATCH,
                seed=index,
            )
            save(tuned.model(0), file)
    return base_file, files


@torch.no_grad()
def plus_mean_difference(base: nn.Module, space: sg.Subspace) -> nn.Module:
    """What the training cameras have in common. It needs no image from the new camera."""
    model = copy.deepcopy(base)
    parts = space.mean_delta.split([math.prod(shape) for shape in space.shapes])
    for name, shape, part in zip(space.names, space.shapes, parts, strict=True):
        model.get_parameter(name).add_(part.view(shape))
    return model


def scores(outputs: list[Tensor], queries: list[Task]) -> Tensor:
    """[cameras, 2]: the cross-entropy, and the accuracy in percent."""
    return torch.tensor(
        [
            [cross_entropy(logits, y), 100 * (logits.argmax(dim=1) == y).float().mean()]
            for logits, (_, y) in zip(outputs, queries, strict=True)
        ]
    )


def print_row(name: str, per_camera: Tensor, note: str = "") -> None:
    spread, (loss, accuracy) = per_camera.std(dim=0), per_camera.mean(dim=0)
    loss_error, accuracy_error = spread / math.sqrt(len(per_camera))
    figures = f"{loss:6.3f} ± {loss_error:.3f}  {accuracy:5.1f} ± {accuracy_error:3.1f}"
    print(f"{name:26} {figures}  {note}".rstrip(), flush=True)


def compare(
    model: resnet18.ResNet18, images: Tensor, work: Path, sizes: Sizes
) -> dict[str, Tensor]:
    """Prints the table, and returns each method's `scores`."""
    # Training, tuning and testing share no image and no camera.
    known, for_tuning, for_test = images.tensor_split([len(images) // 2, 7 * len(images) // 10])
    cameras = [Camera.random() for _ in range(sizes.training_cameras)]
    base_file, files = write_checkpoints(
        model, labelled(known), cameras, sizes.finetune_steps, work
    )
    tuning = [episode(Camera.random(), for_tuning, 4) for _ in range(sizes.tuning_cameras)]
    test = [episode(Camera.random(), for_test, 14) for _ in range(sizes.test_cameras)]
    supports, queries = [support for support, _ in test], [query for _, query in test]

    space, by_tensor = (
        sg.Subspace.from_checkpoints(base_file, files, sizes.rank, per_tensor=each, memory="1GB")
        for each in (False, True)
    )
    shifted = plus_mean_difference(model, space)
    print(
        f"{space.size:,} parameters; {len(files)} checkpoints; effective rank "
        f"{space.effective_rank:.1f}; rank {space.rank} keeps {space.captured_energy:.0%}."
    )
    print(f"Mean ± standard error over {len(test)} unseen cameras, {images.shape[1]} shots each:")
    print(f"{'':26}  cross-entropy  accuracy %")

    results = {}
    for name, own in (("unadapted", model), ("mean difference", shifted)):
        with torch.no_grad():
            results[name] = scores([own(x) for x, _ in queries], queries)
        print_row(name, results[name])
    for name, base, directions, start in (
        ("SGD", model, None, None),
        ("mean difference, then SGD", shifted, None, None),
        ("SubGD", model, space, None),
        ("SubGD from the mean", model, space, "mean"),
        ("per tensor", model, by_tensor, None),
        ("per tensor, from the mean", model, by_tensor, "mean"),
    ):
        in_subspace = PER_TENSOR_RATES if directions is by_tensor else SUBGD_RATES
        rates = SGD_RATES if directions is None else in_subspace
        best = sg.tune(
            base,
            directions,
            tuning,
            cross_entropy,
            start=start,
            rates=rates,
            score_every=3,
            max_steps=sizes.max_steps,
            widen=False,  # so that every method gets the same number of trials
            margin=1,
            engine="loop",
        )
        fleet = sg.adapt(
            base,
            directions,
            supports,
            cross_entropy,
            best.lr,
            best.steps,
            start=start,
            guard=False,
            engine="loop",
        )
        results[name] = scores(fleet.predict(x for x, _ in queries), queries)
        edge = " (the grid's edge)" if best.lr in (rates[0], rates[-1]) else ""
        print_row(name, results[name], f"{best.steps} steps at lr {best.lr:g}{edge}")

    # Cameras differ far more than methods do, so compare the methods camera by camera.
    print_row("SubGD − SGD", results["SubGD"] - results["SGD"])
    print("Less the mean difference:")
    for name in list(results)[3:]:
        print_row(name, results[name] - results["mean difference"])
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("image_folder", type=Path)
    parser.add_argument("work_folder", type=Path)
    parser.add_argument("--weights", type=Path, help="a ResNet-18 safetensors file; no download")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    try:
        images = read_images(args.image_folder)
        compare(resnet18.pretrained(args.weights), images, args.work_folder, Sizes())
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(2, f"error: {error}\n")
