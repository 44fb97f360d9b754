"""A `TableModel` as one file. docs/file-format.md specifies it."""

from dataclasses import asdict
from typing import Any

import lightgbm
import numpy as np
import torch

from ..files import PathLike
from ..storage import container
from .blend import LEVELS, Blend
from .candidates import Candidates
from .encoding import Column, Scale, width_of
from .history import History
from .learning import NEW, Learned
from .mixed import MixedModel
from .networks import Pooled, Prior, Priors, weight_count
from .rows import Rows
from .table_model import Layout, TableModel
from .trees import Trees

FORMAT = container.Format("regressor", 1, "FewShotRegressor.save or subgd fit")

_MIXED = "linear", "on_trees", "trees_offset", "network_offset"


def save(path: PathLike, model: TableModel, random_state: int | None) -> None:
    learned, (names, folds, rows, times) = model.learned, model.history.contents()
    candidates, blend = learned.candidates, learned.blend
    parts: dict[str, dict[str, np.ndarray]] = {
        "groups": {"names": _bytes("".join(names)), "lengths": _lengths(names), "folds": folds},
        "rows": {**_fields(rows), "times": times},
        "blend": {name: getattr(blend, name) for name in ("sizes", "weights", "widths", "errors")},
    }
    parts |= {name: _fields(mixed) for name in _MIXED if (mixed := getattr(candidates, name))}
    for fold, trees in enumerate(learned.trees):
        text = trees.booster.model_to_string() if trees.booster else ""
        parts[f"trees.{fold}"] = {**_fields(trees.linear), "text": _bytes(text)}
    if candidates.pooled and candidates.priors:
        parts["pooled"] = {str(fold): each for fold, each in enumerate(candidates.pooled.weights)}
        parts |= {f"prior.{n}": _fields(prior) for n, prior in enumerate(candidates.priors.members)}
        parts["typical"] = _fields(candidates.priors.typical)
    fields = {
        "layout": asdict(model.layout),
        "columns": [asdict(column) for column in model.columns],
        "target": asdict(model.target),
        "usual_weight": model.usual_weight,
        "fence": model.fence,
        "spelling": model.spelling,
        "folds": len(learned.trees),
        "candidates": blend.names,
        "random_state": random_state,
    }
    tensors = {
        f"{part}.{name}": torch.from_numpy(np.array(values, order="C"))
        for part, arrays in parts.items()
        for name, values in arrays.items()
    }
    container.write(path, FORMAT, fields, tensors)


def load(path: PathLike) -> tuple[TableModel, int | None]:
    """With the `random_state` that it was fitted with."""
    file = _File(path, FORMAT)
    with file.refusing_damage():
        fields = file.fields
        columns = [
            Column(**{**each, "scale": Scale(**each["scale"]), "bounds": tuple(each["bounds"])})
            for each in fields["columns"]
        ]
        layout, d, folds = Layout(**fields["layout"]), width_of(columns), range(fields["folds"])
        candidates = file.candidates(d, folds)
        if fields["candidates"] != candidates.names(layout.in_order):
            raise file.damaged("invalid candidates")
        trees = [file.trees(f"trees.{fold}", d) for fold in folds]
        learned = Learned(trees, candidates, file.blend(fields["candidates"]))
        scales = Scale(**fields["target"]), float(fields["usual_weight"])
        (low, high), history = map(float, fields["fence"]), file.history(d, len(folds))
        model = TableModel(
            layout, columns, *scales, learned, history, (low, high), dict(fields["spelling"])
        )
        return model, fields["random_state"]


def _fields(value: Any) -> dict[str, np.ndarray]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def _lengths(names: list[str]) -> np.ndarray:
    return np.array([len(name) for name in names], dtype=np.int64)


class _File(container.StoredFile):
    def floats(self, name: str, *shape: int | None) -> np.ndarray:
        return self.tensor(name, *shape).numpy()

    def integers(self, name: str, count: int | None, low: int, high: float = np.inf) -> np.ndarray:
        values = self.tensor(name, count, dtype=torch.int64).numpy()
        if ((values < low) | (values > high)).any():
            raise self.damaged(f"invalid {name}")
        return values

    def text(self, name: str) -> str:
        data = self.tensor(name, None, dtype=torch.uint8).numpy().tobytes()
        return data.decode(errors="surrogatepass")

    def grouped_rows(self, part: str, d: int) -> Rows:
        counts = self.integers(f"{part}.counts", None, 1)
        y, w = (self.floats(f"{part}.{name}", int(counts.sum())) for name in "yw")
        return Rows(self.floats(f"{part}.x", len(y), d + 1), y, w, counts)

    def history(self, d: int, folds: int) -> History:
        rows, text = self.grouped_rows("rows", d), self.text("groups.names")
        lengths = self.integers("groups.lengths", len(rows), 1)
        names = [text[end - n : end] for end, n in zip(lengths.cumsum(), lengths, strict=True)]
        of_groups = self.integers("groups.folds", len(rows), NEW, folds - 1)
        return History(names, of_groups, rows, self.floats("rows.times", len(rows.y)))

    def mixed(self, part: str, d: int) -> MixedModel:
        q = len(varying := self.integers(f"{part}.varying", None, 0, d))
        beta, covariance = (
            self.floats(f"{part}.beta", d + 1),
            self.floats(f"{part}.covariance", q, q),
        )
        return MixedModel(beta, varying, covariance, self.floats(f"{part}.noise"))

    def trees(self, part: str, d: int) -> Trees:
        try:
            text = self.text(f"{part}.text")
            return Trees(self.mixed(part, d), lightgbm.Booster(model_str=text) if text else None)
        except lightgbm.basic.LightGBMError as error:
            raise self.damaged(error) from error

    def candidates(self, d: int, folds: range) -> Candidates:
        simple = (
            self.mixed("linear", d),
            self.mixed("on_trees", d + 1),
            self.mixed("trees_offset", 1),
        )
        if "network_offset.beta" not in self.names:
            return Candidates(*simple)
        n = weight_count(d + 1)
        priors = [
            Prior(self.floats(f"prior.{k}.base", n), self.floats(f"prior.{k}.directions", None, n))
            for k in folds
        ]
        return Candidates(
            *simple,
            self.mixed("network_offset", 1),
            Pooled([self.floats(f"pooled.{fold}", weight_count(d)) for fold in folds]),
            Priors(priors, self.grouped_rows("typical", d)),
        )

    def blend(self, names: list[str]) -> Blend:
        count = len(sizes := self.integers("blend.sizes", None, 0))
        widths = {"weights": len(names), "widths": len(LEVELS), "errors": 1 + len(names)}
        arrays = (self.floats(f"blend.{name}", count, width) for name, width in widths.items())
        return Blend(names, sizes, *arrays)
