"""A two-layer ReLU network with weight decay, and a target head with ‖w‖ ≤ r."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import mse_loss

import subgd_fast as sg

from .. import plots
from ..comparison import Method, Trial
from ..report import Report, Row
from ..study import Study, Tensors
from ..tasks import Episode, Task, squared_errors
from . import common
from .families import Tasks, two_layer_body


class Size(NamedTuple):
    d: int
    units: int  # of the true body
    width: int
    source_tasks: tuple[int, ...]
    source_samples: int
    steps: int
    decays: tuple[float, ...]  # times 1 / √(n_S T)
    shots: tuple[int, ...]
    many_shots: int
    targets: int
    draws: int  # of the source data, for each point of the source rate


FULL = Size(
    d=20,
    units=6,
    width=64,
    source_tasks=(25, 50, 100, 200, 400),
    source_samples=100,
    steps=2000,
    decays=(0.1, 0.3, 1.0),
    shots=(10, 20, 40, 80, 160),
    many_shots=4000,
    targets=100,
    draws=4,
)
QUICK = Size(8, 3, 24, (8, 64), 60, 200, (0.3,), (10, 40), 1000, 24, 1)
NOISE = 0.3
RADII = [{"radius": 2 ** (i / 2)} for i in range(-3, 10)]
TABLE = "excess, two layers"


def two_layer(study: Study, report: Report) -> None:
    size = QUICK if study.quick else FULL
    B = torch.randn(size.d, size.units, generator=study.generator("true units"))
    B *= 2**0.5 / B.norm(dim=0)  # each feature then has a mean square of 1
    with study.seeded("two layers"):
        body = two_layer_body(size.d, size.width)
        scratch = nn.Sequential(body, nn.Linear(size.width, 1, bias=False))

    def tasks(purpose: str, count: int) -> Tasks:
        return Tasks.draw(B, count, NOISE, study.generator(f"two layers {purpose}"), relu=True)

    def episodes(purpose: str, count: int, shots: int, queries: int, noisy: bool) -> list[Episode]:
        """The queries have no noise, so that the error on them is the excess risk."""
        drawn, generator = tasks(purpose, count), study.generator(f"{purpose} {shots}")
        parts = drawn.sample(shots, generator, noisy), drawn.sample(queries, generator, noisy=False)
        return list(zip(*parts, strict=True))

    def candidates(count: int, draw: int) -> list[sg.Representation]:
        def data() -> list[Task]:
            purpose = "sources" + "'" * draw
            return tasks(purpose, count).sample(size.source_samples, study.generator(purpose))

        return [
            common.learned(
                *(study, f"two layers, {count} tasks, draw {draw}, decay {decay:g}", body, data),
                weight_decay=decay / (count * size.source_samples) ** 0.5,
                steps=size.steps,
                lr=3e-2,
                batch_size=max(4096 // count, 8),
                bias=False,
            )
            for decay in size.decays
        ]

    def head(name: str, bodies: Sequence[sg.Representation | nn.Module], trial: Trial) -> Row:
        risks = study.stage(
            f"{TABLE}: {name} from {trial.shots} samples", partial(_risks, bodies, trial)
        )
        return Row(name, trial.shots, risks["risks"], table=TABLE)

    def trial(shots: int, tuning: int, test: int, noisy: bool = True) -> Trial:
        parts = (
            episodes("tuning", tuning, shots, 200, noisy),
            episodes("test", test, shots, 1000, noisy),
        )
        options = {"max_steps": size.steps // 4, "score_every": 10}
        return Trial(shots, *parts, mse_loss, mse_loss, options, TABLE)

    learned = {n: [candidates(n, draw) for draw in range(size.draws)] for n in size.source_tasks}
    # With many samples and no noise at the target, only the body's error is left.
    plenty = trial(size.many_shots, 4, size.targets // 4, noisy=False)
    by_source = [
        fmean(
            head(f"{count} tasks, draw {i},", bodies, plenty).mean for i, bodies in enumerate(draws)
        )
        for count, draws in learned.items()
    ]
    totals = [count * size.source_samples for count in size.source_tasks]
    report.measurements["Two layers: excess risk against n_S·T"] = {
        "n_S·T": totals,
        "risk": by_source,
    }

    rows: dict[str, list[Row]] = {}
    for shots in size.shots:
        few = trial(shots, size.targets // 4, size.targets)
        for row in (
            head("Representation", learned[size.source_tasks[-1]][0], few),
            head("Untrained body", [body], few),
            few.run(study, Method("From scratch", scratch, optimizer="adam")),
        ):
            report.rows.append(row)
            rows.setdefault(row.method, []).append(row)
    for ours, *rivals in zip(*rows.values(), strict=True):
        claim = f"Two layers: at n_T = {ours.shots} the representation beats learning from scratch"
        report.check_beats(claim, ours, rivals)

    figure, panels = plots.panels(2)
    alone: dict[str, common.Line] = {"Representation": (totals, by_source)}
    by_target: dict[str, common.Line] = {
        name: (size.shots, [row.mean for row in some]) for name, some in rows.items()
    }
    for panel, axis, lines in zip(panels, ("n_S·T", "n_T"), (alone, by_target), strict=True):
        rate = _check_square_root_rate(report, axis, *lines["Representation"])
        common.draw(panel, lines, {f"1 / √({axis})": rate}, xlabel=axis)
    panels[0].set_title(f"n_T = {size.many_shots:,}, without noise")
    panels[1].set_title(f"n_S·T = {totals[-1]:,}")
    report.figures["two-layers"] = figure


def _risks(bodies: Sequence[sg.Representation | nn.Module], trial: Trial) -> Tensors:
    """Returns the test risks for the body and the radius that do best on the tuning tasks."""
    grid = [{**radius, "bias": False} for radius in RADII]
    tuned = [(*common.best_options(body, trial.tuning, grid), body) for body in bodies]
    options, _, body = min(tuned, key=lambda found: found[1])
    supports, queries = zip(*trial.test, strict=True)
    return {"risks": squared_errors(sg.fit_heads(body, supports, **options), queries)}


def _check_square_root_rate(
    report: Report, axis: str, sizes: Sequence[float], risks: Sequence[float]
) -> common.Line:
    """The theorem leaves its constant open, so the rate is drawn through the first point."""
    rate = [risks[0] * (sizes[0] / size) ** 0.5 for size in sizes]
    report.check(
        f"Two layers: the risk stays under the rate 1/√({axis}) through its first point",
        all(risk <= limit for risk, limit in zip(risks, rate, strict=True)),
        f"it ends at {risks[-1] / rate[-1]:.2f} of that rate; the log-log slope is "
        f"{common.slope(sizes, risks):.2f}",
    )
    return sizes, rate
