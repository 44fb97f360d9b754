"""Learning a representation as a stage, and fitting and drawing rates."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import subgd_fast as sg

from ..study import Study, Tensors
from ..tasks import Episode, Task, squared_errors


def learn(body: nn.Module, tasks: Sequence[Task], **options: Any) -> sg.Representation:
    """Every part of the suite gets its representation here."""
    return sg.learn_representation(body, tasks, **options)


def learned(
    study: Study, name: str, body: nn.Module, tasks: Callable[[], Sequence[Task]], **options: Any
) -> sg.Representation:
    """Learns a representation as a stage of the study, which keeps the bytes of its file."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "representation.safetensors"

        def compute() -> Tensors:
            learn(body, tasks(), seed=study.seed, **options).save(file)
            return {"file": torch.from_numpy(np.fromfile(file, np.uint8))}

        study.stage(f"{name}: learning the representation", compute)["file"].numpy().tofile(file)
        return sg.Representation.load(file, body)


def best_options(
    body: sg.Representation | nn.Module, episodes: Sequence[Episode], grid: Sequence[dict[str, Any]]
) -> tuple[dict[str, Any], float]:
    """The options of `fit_heads` with the lowest mean error on the queries, and that error."""
    supports, queries = zip(*episodes, strict=True)
    means = [float(squared_errors(sg.fit_heads(body, supports, **o), queries).mean()) for o in grid]
    return grid[int(np.argmin(means))], min(means)


def slope(sizes: Sequence[float], risks: Sequence[float]) -> float:
    """Returns the slope of the least-squares line in log-log coordinates."""
    return float(np.polyfit(np.log(sizes), np.log(risks), 1)[0])


Line = tuple[Sequence[float], Sequence[float]]


def draw(
    panel: Any, measured: Mapping[str, Line], rates: Mapping[str, Line], **labels: str
) -> None:
    for label, line in measured.items():
        panel.plot(*line, "o-", label=label)
    for (label, line), style in zip(rates.items(), ("--", ":"), strict=False):
        panel.plot(*line, style, color="gray", label=label)
    panel.set(**{"xscale": "log", "yscale": "log", "ylabel": "excess risk", **labels})
    sizes = next(iter(measured.values()))[0]
    panel.set_xticks(sizes, [f"{size:,g}" for size in sizes], fontsize="small")
    panel.set_xticks([], minor=True)
    panel.legend(fontsize="small")
