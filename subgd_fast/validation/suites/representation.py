"""Few-shot learning by a shared representation (Du et al., 2020), and how it compares to SubGD."""

from .. import rivers
from ..report import Report
from ..study import Study
from ..transfer import comparison
from ..transfer.angles import angles
from ..transfer.assumptions import assumptions
from ..transfer.linear_rates import rates
from ..transfer.linear_setting import NOISE, Setting
from ..transfer.two_layer import two_layer

LEAST_BASINS = 24


def run(study: Study) -> Report:
    # Read first, so that a wrong folder costs no time.
    folder = study.only_folder("representation")
    basins = rivers.read_basins(folder, LEAST_BASINS) if folder else []
    linear = Setting(study)
    report = Report("A shared representation" + ("" if basins else ", WITHOUT the rivers"), "MSE")
    report.departures += [
        "The source proves rates and runs no experiments, so all sizes are ours. The linear tasks "
        f"have d = {linear.size.d}, k = {linear.size.k} and noise of σ = {NOISE:g}.",
        "The two-layer network is trained by Adam, which need not find the minimum that the "
        "theorem assumes.",
        "On the sinusoids, SGD and SubGD start from a network trained on one wave, not from MAML.",
    ]
    for part in (rates, assumptions, angles):
        part(linear, report)
    two_layer(study, report)
    comparison.on_sinusoids(study, report)
    if basins:
        study.depends_on(*(part for basin in basins for part in basin))
        comparison.on_rivers(study, report, basins)
    else:
        report.departures.append("The rivers are skipped. Pass the CAMELS-US folder as --data.")
    return report
