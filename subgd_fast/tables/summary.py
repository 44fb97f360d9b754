"""The error against the number of samples: as a table, in words and as a picture."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .candidates import MIXED, NETWORK, PRIOR, TREES
from .table_model import TableModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OURS = "FewShotRegressor"
_SHOWN = OURS, MIXED, TREES, NETWORK, PRIOR
_WORTHWHILE, _MOST_OF_THE_GAIN = 0.03, 0.8


def errors_of(model: TableModel) -> pd.DataFrame:
    blend = model.learned.blend
    samples = pd.Index(blend.sizes, name="samples")
    return pd.DataFrame(model.target.unit * np.sqrt(blend.errors), samples, [OURS, *blend.names])


def in_words(model: TableModel) -> str:
    errors, layout = errors_of(model), model.layout
    shown = errors.filter(_SHOWN).reset_index().to_string(index=False, float_format="{:.4g}".format)
    how = "their first rows, on their later ones" if layout.in_order else "some of their rows"
    title = f"Root mean squared error of {layout.target or 'y'} on held-out groups, given {how}"
    lines = [title, "", shown, "", _advice(errors[OURS])]
    if PRIOR not in errors:
        lines.append(
            "No priors were learned: they need six groups of several rows. With fewer, these "
            "figures and the intervals of new groups are rough."
        )
    return "\n".join(lines)


def _advice(errors: pd.Series) -> str:
    if len(errors) == 1:
        return "Too few groups have several rows to tell whether adapting helps."
    gains = 1 - errors / max(errors.iloc[0], np.finfo(float).tiny)
    if not errors.iloc[0] or gains.max() < _WORTHWHILE:
        return "Adapting does not help: a group's own rows hardly lower its error."
    enough = int(gains.index[gains >= _MOST_OF_THE_GAIN * gains.max()][0])
    return (
        f"Adapting helps: {gains.idxmax()} samples lower a group's error by {gains.max():.0%}. "
        f"Most of that, {gains[enough]:.0%}, is there from {enough}."
    )


def picture(model: TableModel) -> "Figure":
    from matplotlib.figure import Figure

    errors, figure = errors_of(model).filter(_SHOWN), Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in errors.items():
        style = {"color": "black", "linewidth": 2.5, "zorder": 3} if name == OURS else {}
        axes.plot(errors.index, values, ".-", label=name, **style)  # type: ignore[arg-type]
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xticks(errors.index, list(map(str, errors.index)))
    axes.set(xlabel="samples of a new group", title="Held-out groups", ylim=(0, None))
    axes.set_ylabel(f"root mean squared error of {model.layout.target or 'y'}", parse_math=False)
    axes.legend()
    return figure
