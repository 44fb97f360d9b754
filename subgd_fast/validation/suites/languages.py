"""New languages for a language model, from LoRA adapters of other languages."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import subgd_fast as sg

from ..report import Report, Row
from ..study import Study, Tensors
from ..texts import MODEL, generated_corpus, real_corpus

UNADAPTED, MEAN, FRESH = "Unadapted", "The mean adapter", "A fresh LoRA"
SUBGD, PER_TENSOR = "SubGD", "SubGD per tensor"
AFTER_MEAN, AFTER_SUBGD = "The mean, then a fresh LoRA", "SubGD, then a fresh LoRA"

_SUPPORT_SHARE = 0.7  # of a text. The queries come from the rest
_BATCH = 2  # windows in a step, for every method

Batches = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Setting:
    sources: int = 48
    tuning: int = 4
    test: int = 16
    window: int = 64
    shots: tuple[int, int] = (64, 512)  # tokens
    blocks: int = 2  # the last so many get adapters
    rank: int = 8
    source_steps: int = 54
    source_lr: float = 4e-3
    lora_rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3, 1e-2)
    max_steps: int = 40
    query_windows: int = 8


_QUICK = Setting(16, 4, 16, 16, (32, 128), 1, 4, 40, 1e-2, (3e-3, 1e-2, 3e-2), 12, 16)


def _batch(windows: Tensor) -> dict[str, Tensor]:
    return {"input_ids": windows, "labels": windows}


class Languages:
    def __init__(self, study: Study, s: Setting) -> None:
        from peft import LoraConfig, get_peft_model

        count, least = s.sources + s.tuning + s.test, 4 * s.query_windows
        corpus = (generated_corpus if study.quick else real_corpus)(study, count, s.window, least)
        study.depends_on(*corpus.texts.values())
        self._study, self._s, (self.model, self._texts) = study, s, corpus
        names, layers = list(self._texts), self.model.config.n_layer
        self._sources, self._tuning = names[: s.sources], names[s.sources : -s.test]
        self._test = names[-s.test :]
        config = LoraConfig(
            r=s.rank,
            lora_alpha=2 * s.rank,
            target_modules=["c_attn", "c_proj", "c_fc"],
            layers_to_transform=list(range(layers - s.blocks, layers)),
            fan_in_fan_out=True,
        )
        with study.seeded("adapter"):
            self.with_lora = get_peft_model(copy.deepcopy(self.model), config).eval()
        self._options: dict[str, Any] = {
            "batch_size": _BATCH,
            "seed": study.seed,
            "progress": False,
        }

    def subspaces(self) -> tuple[sg.Subspace, sg.Subspace]:
        """Of the whole model and per tensor, from the files that PEFT saves."""
        s, tasks = self._s, {name: _batch(self._texts[name]) for name in self._sources}
        deltas = self._study.differences(
            "source adapters",
            lambda: sg.finetune(
                self.with_lora, tasks, None, s.source_steps, s.source_lr, **self._options
            ),
        )
        adapter = copy.deepcopy(self.with_lora)
        params = [param for param in adapter.parameters() if param.requires_grad]
        start = parameters_to_vector(params).detach()
        with TemporaryDirectory() as folder:
            for number, delta in enumerate(deltas):
                vector_to_parameters(start + delta, params)
                adapter.save_pretrained(f"{folder}/{number}", save_embedding_layers=False)
            whole, by_tensor = (
                sg.Subspace.from_checkpoints(self.model, folder, form="factored", per_tensor=each)
                for each in (False, True)
            )
        return whole, by_tensor

    def rows(self, shots: int, space: sg.Subspace, by_tensor: sg.Subspace) -> list[Row]:
        """Each method is tuned on the tuning languages, and scored on the test languages."""
        s, rows = self._s, dict[str, Row]()

        def fleet(method: str, names: list[str], lr: float, steps: int) -> sg.TaskModels:
            supports = self._supports(names, shots)
            return sg.adapt(*operands(method), supports, None, lr, steps, **options(method, names))

        def operands(method: str) -> tuple[Any, sg.Subspace | None]:
            if method in (FRESH, AFTER_MEAN, AFTER_SUBGD):
                return self.with_lora, None
            return self.model, by_tensor if method == PER_TENSOR else space

        def options(method: str, names: list[str]) -> dict[str, Any]:
            start: Any = "mean" if method == MEAN else None
            if first := {AFTER_MEAN: MEAN, AFTER_SUBGD: SUBGD}.get(method):
                start = fleet(first, names, rows[first].lr or 0, rows[first].steps or 0)
            optimizer = "sgd" if operands(method)[1] else "adam"
            return {"start": start, "optimizer": optimizer, **self._options}

        def scored(method: str) -> Tensors:
            lr, steps = 0.0, 0
            if method not in (UNADAPTED, MEAN):
                supports, in_subspace = self._supports(self._tuning, shots), operands(method)[1]
                queries = self._queries(self._tuning, s.query_windows // 2)
                # A LoRA overfits one window within a few steps, so it is scored after each.
                brief = not in_subspace and shots == s.shots[0]
                best = sg.tune(
                    *operands(method),
                    {name: (supports[name], queries[name]) for name in self._tuning},
                    None,
                    rates=None if in_subspace else s.lora_rates,
                    max_steps=s.max_steps // 2 if brief else s.max_steps,
                    score_every=1 if brief else 4 if in_subspace else 2,
                    **options(method, self._tuning),
                )
                lr, steps = best.lr, best.steps
            tested = fleet(method, self._test, lr, steps)
            setting = torch.tensor([lr, steps, len(tested.diverged)], dtype=torch.float64)
            return {"scores": self.losses(tested), "setting": setting}

        for method in (UNADAPTED, MEAN, FRESH, AFTER_MEAN, SUBGD, PER_TENSOR, AFTER_SUBGD):
            tuned = method not in (UNADAPTED, MEAN)
            stage = f"{method}, {shots} tokens" if tuned else method
            found = self._study.stage(stage, lambda method=method: scored(method))  # type: ignore[misc]
            lr, steps, diverged = found["setting"].tolist()
            setting = (lr, int(steps), int(diverged)) if tuned else (None, None, 0)
            rows[method] = Row(method, shots, found["scores"], *setting)
        return list(rows.values())

    def losses(self, fleet: sg.TaskModels) -> Tensor:
        queries = self._queries(self._test, self._s.query_windows).items()
        return torch.stack([fleet.predict({name: query})[name].loss for name, query in queries])

    def exported(self, space: sg.Subspace, row: Row) -> Tensors:
        """One test language's adapter through PEFT: exact, and cut to the sources' rank."""
        from peft import PeftModel

        first = self._test[:1]
        (query,), supports = (
            self._queries(first, self._s.query_windows).values(),
            self._supports(first, row.shots),
        )
        fleet = sg.adapt(
            self.model, space, supports, None, row.lr or 0, row.steps or 0, **self._options
        )
        errors, losses = [], []
        for rank in (None, self._s.rank):
            with TemporaryDirectory() as folder, torch.no_grad():
                errors.append(fleet.save_adapter(0, Path(folder), rank))
                losses.append(
                    PeftModel.from_pretrained(copy.deepcopy(self.model), folder)(**query).loss
                )
        own = fleet.predict([query])[0].loss
        return {"errors": torch.tensor(errors), "extra": torch.stack(losses) - own}

    def _supports(self, names: list[str], shots: int) -> Batches:
        def drawn(name: str) -> Tensor:
            early = self._texts[name][: int(_SUPPORT_SHARE * len(self._texts[name]))]
            order = torch.randperm(len(early), generator=self._study.generator(name))
            return early[order[: shots // self._s.window]]

        return {name: _batch(drawn(name)) for name in names}

    def _queries(self, names: list[str], windows: int) -> Batches:
        """Evenly spaced over the end of each text."""
        late = {n: (t := self._texts[n])[int(_SUPPORT_SHARE * len(t)) :] for n in names}
        return {n: _batch(t[:: max(len(t) // windows, 1)][:windows]) for n, t in late.items()}


def run(study: Study) -> Report:
    if missing := [name for name in ("transformers", "peft") if find_spec(name) is None]:
        raise sg.InputError(f"The languages suite needs more. Run pip install {' '.join(missing)}.")
    if study.quick:
        study.refuse_data("quick languages")
    s = _QUICK if study.quick else Setting()
    languages = Languages(study, s)
    space, by_tensor = languages.subspaces()
    what = "a tiny GPT-2 on generated languages" if study.quick else MODEL
    report = Report(f"New languages for {what}", "nats a token")
    for shots in s.shots:
        report.rows += languages.rows(shots, space, by_tensor)

    few, many = s.shots
    export = study.stage("export", lambda: languages.exported(space, report.row(SUBGD, few)))
    report.measurements["One language's adapter, as PEFT loads it"] = {
        "rank": [s.sources * s.rank, s.rank],
        "error of the weights": export["errors"].tolist(),
        "nats lost": export["extra"].tolist(),
    }
    _check(report, few, many)
    diagnosis = sg.diagnose(space)
    report.check(
        "diagnose does not rule the subspace out from the weights alone",
        diagnosis.verdict != "no",
        f"it says {diagnosis.verdict!r}, with {diagnosis.captured:.1%} of a held-out adapter",
    )
    report.figures["gains"] = _gains(report, s.shots)
    return report


def _check(report: Report, few: int, many: int) -> None:
    ours, before = report.row(AFTER_SUBGD, few), report.row(UNADAPTED, few).mean
    gain, fresh = before - ours.mean, before - report.row(FRESH, few).mean
    report.check(
        f"At {few} tokens, SubGD and then a LoRA gains twice what a fresh LoRA does",
        gain >= 2 * fresh and gain > 0,
        f"{gain:.3f} against {fresh:.3f} nats",
    )
    claim = f"At {few} tokens, it is significantly ahead of the mean and then a LoRA"
    report.check_beats(claim, ours, [report.row(AFTER_MEAN, few)])
    ours, rivals = report.row(AFTER_SUBGD, many), [report.row(m, many) for m in (FRESH, AFTER_MEAN)]
    report.check(
        f"At {many} tokens, neither is significantly ahead of it",
        not any(report.beats(rival, ours) for rival in rivals),
        f"mean {ours.mean:.3f}, against " + " and ".join(f"{rival.mean:.3f}" for rival in rivals),
    )


def _gains(report: Report, sizes: tuple[int, ...]) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, shots in zip(figure.subplots(1, len(sizes), sharey=True), sizes, strict=True):
        before = report.row(UNADAPTED, shots).scores
        rows = [row for row in report.rows if row.shots == shots and row.method != UNADAPTED]
        gains = [Row(row.method, shots, before - row.scores) for row in reversed(rows)]
        halves = [gain.mean_interval[1] - gain.mean for gain in gains]
        axes.barh([gain.method for gain in gains], [gain.mean for gain in gains], xerr=halves)
        axes.set(title=f"{shots} tokens", xlabel="nats a token gained, with the 95% interval")
    return figure
