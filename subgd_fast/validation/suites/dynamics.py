"""Neural ODEs for new members of a family of dynamical systems, from one trajectory each.

This is not from the paper. A network under Runge-Kutta 4 learns from pairs of successive states,
and is scored on whole rollouts from new starts.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .. import plots
from ..comparison import Method, Trial, learned_prior, learned_subspace
from ..report import Report
from ..study import Study
from ..systems import GLYCOLYSIS, LOTKA_VOLTERRA, Systems
from ..tasks import Episode, Task, pooled
from ..untuned import Untuned

SVD = "Fine-tune and SVD"
CLAIMED_ERRORS = {LOTKA_VOLTERRA.name: 1e-6, GLYCOLYSIS.name: 8e-5}
QUERIES, SUPPORTS = 32, 4


def run(study: Study) -> Report:
    study.refuse_data("dynamics")
    report = Report("Dynamical systems", "rollout MSE")
    report.departures += [
        "This is not from the paper. The settings are those of Kirchmeyer et al. (2022).",
        f"Each of the four new systems is adapted {SUPPORTS} times, from another trajectory.",
    ]
    report.measurements["Learning the priors"] = {"CPU seconds": [], "rank": []}
    for systems in [LOTKA_VOLTERRA] if study.quick else [LOTKA_VOLTERRA, GLYCOLYSIS]:
        _compare(study, report, systems)
    return report


def _pairs(trajectories: Tensor) -> Task:
    """Each sample is a sequence of one step."""
    return trajectories[:, :-1].flatten(0, 1)[:, None], trajectories[:, 1:].flatten(0, 1)[:, None]


def _episode(
    systems: Systems, parameters: tuple[float, float], random: np.random.Generator
) -> Episode:
    support, query = systems.trajectories(parameters, 1 + QUERIES, random).split([1, QUERIES])
    return _pairs(support), (query[:, :1].expand_as(query[:, 1:]), query[:, 1:])


def _compare(study: Study, report: Report, systems: Systems) -> None:
    name, random = systems.name, np.random.default_rng(study.seed_for(systems.name))
    known = [
        _pairs(systems.trajectories(p, systems.known_trajectories, random)) for p in systems.known
    ]
    test = [_episode(systems, p, random) for p in systems.new for _ in range(SUPPORTS)]
    with study.seeded("network"):  # its own unit of time is two steps of the data
        network = sg.EulerStateSpace(
            0,
            len(systems.starts),
            (32, 32),
            dt=0.5,
            activation=nn.SiLU,
            initial_state=True,
            method="rk4",
        )

    def pretrained() -> nn.Module:
        model: nn.Module = network
        for lr in (3e-3, 3e-4):
            model = sg.finetune(
                model, [pooled(known)], mse_loss, 3000, lr, 128, seed=study.seed
            ).model(0)
        return model

    base = study.trained(f"{name}: pre-training", network, pretrained)
    deltas = study.differences(
        f"{name}: fine-tuning",
        lambda: sg.finetune(base, known, mse_loss, 3000, 3e-4, 64, seed=study.seed),
    )
    prior = learned_prior(study, name, network, lambda: known, shots=systems.states - 1)
    trial, untuned = Trial(1, [], test, mse_loss, mse_loss, table=name), Untuned(study, report)
    rival = untuned.alone(trial, Method(SVD, base, learned_subspace(deltas, base)))
    report.rows += [rival, ours := untuned.alone(trial, prior)]
    report.check_beats(f"On {name}, the learned prior beats fine-tuning and the SVD", ours, [rival])
    assert isinstance(prior.space, sg.Subspace)
    for column, value in zip(
        report.measurements["Learning the priors"].values(),
        (prior.seconds, prior.space.rank),
        strict=True,
    ):
        column.append(value)
    if not study.quick:
        report.check(
            f"On {name}, the mean MSE is at most {CLAIMED_ERRORS[name]:g}",
            ours.mean <= CLAIMED_ERRORS[name],
            f"{ours.mean:.2g}",
        )

    x, y = test[0][1]
    rollout = sg.solve(prior.model, prior.space, [test[0][0]]).predict([x[:1]])[0][0]
    curves = torch.cat([y[0], rollout], dim=1).T.numpy()
    report.figures[name.split()[-1].lower()] = plots.traces(
        curves, xlabel="step", ylabel="true and predicted states"
    )
