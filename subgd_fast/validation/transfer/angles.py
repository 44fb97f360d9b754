"""On linear tasks, SubGD's subspace and the representation estimate the same space."""

from functools import partial

import numpy as np
from scipy.linalg import subspace_angles
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .. import plots
from ..comparison import learned_subspace
from ..report import Report
from . import common
from .linear_setting import Setting

MOST_DEGREES = 10.0


def angles(setting: Setting, report: Report) -> None:
    study, sources = setting.study, setting.tasks("sources", setting.plenty)
    sizes = [4 * setting.d * 2**i for i in range(3)]
    model = nn.Linear(setting.d, 1, bias=False)
    nn.init.zeros_(model.weight)

    def finetune(name: str, samples: int) -> sg.TaskModels:
        tasks = sources.sample(samples, study.generator(name))  # those of the representation
        return sg.finetune(model, tasks, mse_loss, 50, 0.2, optimizer="sgd")

    found: dict[str, list[float]] = {}
    for samples in sizes:
        name = f"{samples} samples for the angles"
        B = setting.learn(name, sources, samples).body.get_parameter("weight").detach().T
        D = study.differences(f"linear, {name}: fine-tuning", partial(finetune, name, samples))
        V = learned_subspace(D, model, setting.k).basis()
        for label, a, b in (
            ("SubGD to learned", V, B),
            ("SubGD to true", V, setting.B),
            ("learned to true", B, setting.B),
        ):
            largest = subspace_angles(a.double().numpy(), b.double().numpy()).max()
            found.setdefault(label, []).append(float(np.degrees(largest)))
    report.measurements["Linear: the largest principal angle, in degrees"] = {"n_S": sizes, **found}
    between = found["SubGD to learned"]
    report.check(
        f"SubGD's subspace and the representation span one space, to {MOST_DEGREES:g}°",
        max(between) < MOST_DEGREES,
        "; ".join(f"{angle:.2f}° at n_S = {n}" for n, angle in zip(sizes, between, strict=True)),
    )
    figure, (panel,) = plots.panels(1)
    lines = {label: (sizes, degrees) for label, degrees in found.items()}
    common.draw(
        panel, lines, {}, xlabel="n_S", ylabel="largest principal angle, degrees", yscale="linear"
    )
    panel.set_ylim(bottom=0)
    report.figures["angles"] = figure
