"""New languages for a language model, from LoRA adapters of other languages."""

import copy
from dataclasses import dataclass
from functools import partial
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
AFTER_PER_TENSOR = "SubGD per tensor, then a fresh LoRA"

# The methods that train a LoRA, each with the one whose result it starts from.
_LORA_AFTER = {FRESH: None, AFTER_MEAN: MEAN, AFTER_SUBGD: SUBGD, AFTER_PER_TENSOR: PER_TENSOR}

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


_QUICK = Setting(
    sources=16,
    window=16,
    shots=(32, 128),
    blocks=1,
    rank=4,
    source_steps=30,
    source_lr=1e-2,
    lora_rates=(3e-3, 1e-2, 3e-2),
    max_steps=8,
    query_windows=16,
)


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
        self.space, self._by_tensor = self._subspaces()

    def _subspaces(self) -> tuple[sg.Subspace, sg.Subspace]:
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

    def add_rows(self, report: Report, shots: int) -> None:
        """Each method is tuned on the tuning languages, and scored on the test languages."""
        for method in (UNADAPTED, MEAN, SUBGD, PER_TENSOR, *_LORA_AFTER):
            tuned = method not in (UNADAPTED, MEAN)
            stage = f"{method}, {shots} tokens" if tuned else method
            found = self._study.stage(stage, partial(self._scored, report, method, shots))
            row = Row(method, shots, found["scores"])
            if tuned:
                lr, steps, diverged, row.tuning_loss = found["setting"].tolist()
                row.lr, row.steps, row.diverged = lr, int(steps), int(diverged)
            report.rows.append(row)

    def _scored(self, report: Report, method: str, shots: int) -> Tensors:
        s, lr, steps, loss = self._s, 0.0, 0, 0.0
        if method not in (UNADAPTED, MEAN):
            supports, is_lora = self._supports(self._tuning, shots), method in _LORA_AFTER
            queries = self._queries(self._tuning, s.query_windows // 2)
            best = sg.tune(
                episodes={name: (supports[name], queries[name]) for name in self._tuning},
                rates=s.lora_rates if is_lora else None,
                max_steps=s.max_steps,
                margin=1,
                score_every=2 if is_lora else 4,
                **self._arguments(report, method, shots, self._tuning),
            )
            lr, steps, loss = best.lr, best.steps, best.loss
        tested = self._fleet(report, Row(method, shots, torch.empty(0), lr, steps), self._test)
        setting = torch.tensor([lr, steps, len(tested.diverged), loss], dtype=torch.float64)
        return {"scores": self.losses(tested), "setting": setting}

    def _fleet(self, report: Report, row: Row, names: list[str]) -> sg.TaskModels:
        return sg.adapt(
            supports=self._supports(names, row.shots),
            lr=row.lr or 0,
            steps=row.steps or 0,
            guard=False,
            **self._arguments(report, row.method, row.shots, names),
        )

    def _arguments(
        self, report: Report, method: str, shots: int, names: list[str]
    ) -> dict[str, Any]:
        """What `tune` and `adapt` both take for this method."""
        common = {"loss_fn": None, **self._options}
        if method not in _LORA_AFTER:
            space = self._by_tensor if method == PER_TENSOR else self.space
            start = "mean" if method == MEAN else None
            return {"model": self.model, "space": space, "start": start, **common}
        first = _LORA_AFTER[method]
        fleet = self._fleet(report, report.row(first, shots), names) if first else None
        return {
            "model": self.with_lora,
            "space": None,
            "start": fleet,
            "optimizer": "adam",
            **common,
        }

    def losses(self, fleet: sg.TaskModels) -> Tensor:
        queries = self._queries(self._test, self._s.query_windows).items()
        return torch.stack([fleet.predict({name: query})[name].loss for name, query in queries])

    def exported(self, report: Report, row: Row) -> Tensors:
        """One test language's adapter through PEFT: exact, and cut to the sources' rank."""
        from peft import PeftModel

        fleet = self._fleet(report, row, self._test[:1])
        (query,) = self._queries(self._test[:1], self._s.query_windows).values()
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
    if study.quick:
        study.refuse_data("quick languages")
    s = _QUICK if study.quick else Setting()
    languages = Languages(study, s)
    what = "a tiny GPT-2 on generated languages" if study.quick else MODEL
    report = Report(f"New languages for {what}", "nats a token")
    for shots in s.shots:
        languages.add_rows(report, shots)

    few, many = s.shots
    export = study.stage("export", lambda: languages.exported(report, report.row(SUBGD, few)))
    report.measurements["One language's adapter, as PEFT loads it"] = {
        "rank": [s.sources * s.rank, s.rank],
        "error of the weights": export["errors"].tolist(),
        "nats lost": export["extra"].tolist(),
    }
    rivals = [report.row(method, many) for method in (UNADAPTED, MEAN)]
    claim = f"At {many} tokens, SubGD beats the unadapted model and the mean adapter"
    report.check_beats(claim, report.row(SUBGD, many), rivals)
    if not study.quick:  # these depend on the model and the texts
        _check_against_lora(report, few, many)
    diagnosis = sg.diagnose(languages.space)
    report.check(
        "diagnose does not rule the subspace out from the weights alone",
        diagnosis.verdict != "no",
        f"it says {diagnosis.verdict!r}, with {diagnosis.captured:.1%} of a held-out adapter",
    )
    report.figures["gains"] = _gains(report, s.shots)
    return report


def _check_against_lora(report: Report, few: int, many: int) -> None:
    def chosen(shots: int) -> Row:
        """By the tuning languages."""
        rows = (report.row(method, shots) for method in (AFTER_SUBGD, AFTER_PER_TENSOR))
        return min(rows, key=lambda row: row.tuning_loss)

    ours, before = chosen(few), report.row(UNADAPTED, few).mean
    gain, fresh = before - ours.mean, before - report.row(FRESH, few).mean
    report.check(
        f"At {few} tokens, '{ours.method}' gains twice what a fresh LoRA does",
        gain >= 2 * fresh and gain > 0,
        f"{gain:.3f} against {fresh:.3f} nats",
    )
    claim = f"At {few} tokens, it is significantly ahead of the mean and then a LoRA"
    report.check_beats(claim, ours, [report.row(AFTER_MEAN, few)])
    ours, rivals = chosen(many), [report.row(method, many) for method in (FRESH, AFTER_MEAN)]
    report.check(
        f"At {many} tokens, neither is significantly ahead of '{ours.method}'",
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
