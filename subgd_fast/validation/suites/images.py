"""Figure 6 and appendix A.4: new classes of images, where the paper finds SubGD's limit."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import subgd_fast as sg

from .. import image_classes, plots
from ..comparison import Method, Trial, learned_subspace
from ..effective_rank import FLAT_GROWTH, last_growth, rank_curves
from ..image_classes import QUERIES, SHOTS, WAYS, Classes
from ..report import Report, wilcoxon
from ..study import Study
from ..tasks import Episode


class Size(NamedTuple):
    channels: int
    pretraining_steps: int
    training_tasks: int
    finetuning_steps: int
    tuning_tasks: int
    test_tasks: int
    max_steps: int


FULL = Size(32, 1000, 512, 10, 10, 100, 20)
QUICK = Size(16, 100, 64, 5, 4, 20, 4)


class FreeHead(sg.Preconditioner):
    """A subspace for the body, and plain steps for the head, whose rows follow a task's labels."""

    V: Tensor
    w: Tensor

    def __init__(self, model: nn.Module, deltas: Tensor) -> None:
        super().__init__(model)
        body = next(model.children())
        space = learned_subspace(
            deltas[:, : sum(p.numel() for p in body.parameters())], body, scaling="max"
        )
        self.register_buffer("V", space.basis())
        self.register_buffer("w", space.weights)

    def forward(self, g: Tensor) -> Tensor:
        body, head = g.tensor_split([len(self.V)], dim=1)
        return torch.cat([(body @ self.V * self.w) @ self.V.T, head], dim=1)


def run(study: Study) -> Report:
    size = QUICK if study.quick else FULL
    folder = study.only_folder("images")
    if folder is None:
        name = "GENERATED patterns (no --data)"
        splits = image_classes.generate(study.generator("images"))
    else:
        name, splits = folder.resolve().name, image_classes.read(folder)
    study.depends_on(size, *(images for classes in splits.values() for images in classes))
    report = Report(f"5-way 5-shot classes of {name} (figure 6, appendix A.4)", "accuracy", True)
    side = splits["train"][0].shape[-1]
    report.departures += [
        f"The images are {name}, at {side} × {side}. The paper's figures are for "
        "miniImageNet at 84 × 84.",
        f"Pre-training takes {size.pretraining_steps:,} steps of 64 images, not up to 200 epochs.",
        f"There are {size.training_tasks} training tasks of {size.finetuning_steps} steps, not "
        f"1,024, and {size.tuning_tasks} tuning tasks, not 20.",
        f"Adapting takes up to {size.max_steps} steps.",
        "BatchNorm keeps the statistics of pre-training.",
    ]

    model = _pretrained(study, size, splits["train"])

    def trajectories() -> sg.TaskModels:
        episodes = _episodes(study, splits, "train", size.training_tasks)
        supports = [support for support, _ in episodes]
        return sg.finetune(model, supports, cross_entropy, size.finetuning_steps, 1e-3)

    deltas = study.differences("Fine-tuning", trajectories)
    _check_growth(study, report, deltas, model)
    _check_overlap(report, deltas, model)

    space = learned_subspace(deltas, model)
    tuning = _episodes(study, splits, "val", size.tuning_tasks)
    test = _episodes(study, splits, "test", size.test_tasks)
    random = sg.Subspace.random(model, space.rank, seed=study.seed)
    # Each method comes with the longest step of its first grid, and its accuracy in the paper.
    methods = [
        (Method("Adam", model, None, "adam"), 3e-3, 0.558),
        (Method("SubGD", model, space), 0.15, 0.539),
        (Method("SubGD, free head", model, FreeHead(model, deltas)), 0.3, None),
        (Method("Random subspace", model, random), 0.1, None),
    ]
    for method, top, paper in methods:
        options: dict[str, Any] = {"max_steps": size.max_steps, "score_every": size.max_steps // 2}
        options["rates"] = method.fixed_grid(top, 3)["rates"]  # which `tune` may widen
        trial = Trial(SHOTS, tuning, test, _errors, _accuracy, options, higher_is_better=True)
        report.rows.append(trial.run(study, method))
        report.rows[-1].paper_mean = paper

    adam, subgd, *_ = report.rows
    evidence = f"{subgd.mean:.3f} against {adam.mean:.3f}, p = {wilcoxon(subgd, adam)[0]:.1g}"
    report.check(
        "SubGD is not significantly better than Adam", not report.beats(subgd, adam), evidence
    )
    low = subgd.mean_interval[0]
    report.check(
        "SubGD still learns: it is above chance",
        low > 1 / WAYS,
        f"its interval starts at {low:.3f}",
    )
    return report


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()


def _errors(logits: Tensor, labels: Tensor) -> Tensor:
    """The share of wrong answers, with the cross-entropy's gradient.

    So `tune` descends the one and chooses by the other. Choosing by the cross-entropy would stop
    early, because it punishes confidence.
    """
    loss = cross_entropy(logits, labels)
    return 1 - _accuracy(logits, labels) + (loss - loss.detach())


def _episodes(study: Study, splits: dict[str, Classes], split: str, count: int) -> list[Episode]:
    classes, generator, episodes = splits[split], study.generator(f"{split} episodes"), []
    labels = torch.arange(WAYS).repeat(SHOTS + QUERIES)
    for _ in range(count):
        chosen = [classes[i] for i in torch.randperm(len(classes), generator=generator)[:WAYS]]
        drawn = [
            own[torch.randperm(len(own), generator=generator)[: SHOTS + QUERIES]] for own in chosen
        ]
        images, cut = torch.stack(drawn, dim=1).flatten(0, 1), WAYS * SHOTS
        images = images.contiguous(memory_format=torch.channels_last)  # faster to pool
        episodes.append(((images[:cut], labels[:cut]), (images[cut:], labels[cut:])))
    return episodes


def _pretrained(study: Study, size: Size, classes: Classes) -> nn.Module:
    """The four-layer network of Vinyals et al. (2016), trained on all training classes.

    As in the authors' runs, it has 32 channels in full, and keeps five rows of its trained head.
    """
    channels, side, width = classes[0].shape[1], classes[0].shape[-1], size.channels
    features = width * (side // 16) ** 2
    with study.seeded("network"):
        body = nn.Sequential()
        for inputs in (channels, width, width, width):
            body.extend(
                [
                    nn.Conv2d(inputs, width, 3, padding=1),
                    nn.BatchNorm2d(width),
                    nn.MaxPool2d(2),
                    nn.ReLU(),  # equals a ReLU before the pooling, on a quarter of the values
                ]
            )
        body.append(nn.Flatten()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network = nn.Sequential(body, nn.Linear(features, len(classes)))

    def train() -> nn.Module:
        # An ordinary loop, because `finetune` would keep BatchNorm's statistics as they are.
        model, generator = copy.deepcopy(network), study.generator("batches")
        images, adam = torch.cat(classes), torch.optim.Adam(model.parameters(), 1e-3)
        labels = torch.repeat_interleave(torch.tensor([len(own) for own in classes]))
        for batch in torch.randint(len(images), (size.pretraining_steps, 64), generator=generator):
            adam.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            adam.step()
        return model

    trained, wide_head = study.trained("Pre-training", network, train).children()
    head = nn.utils.skip_init(nn.Linear, features, WAYS)
    head.load_state_dict({name: rows[:WAYS] for name, rows in wide_head.state_dict().items()})
    return nn.Sequential(trained, head).eval()


def _check_growth(study: Study, report: Report, deltas: Tensor, model: nn.Module) -> None:
    lines = rank_curves(study, report, {"tasks' differences": deltas}, model)
    _, ours = lines["tasks' differences"]
    report.check(
        "The effective rank does not flatten: the last doubling of the tasks adds "
        f"{FLAT_GROWTH - 1:.0%} or more",
        last_growth(ours) >= FLAT_GROWTH,
        f"{ours[-2]:.1f} to {ours[-1]:.1f}",
    )
    report.figures["figure-6"] = plots.curves(lines, xlabel="tasks", ylabel="effective rank")


def _check_overlap(report: Report, deltas: Tensor, model: nn.Module) -> None:
    """Checks the claim that the tasks have some directions in common, but too few."""
    known, held_out = deltas.tensor_split([len(deltas) * 7 // 8])
    V = learned_subspace(known, model).basis()
    captured, by_chance = float((held_out @ V).norm() / held_out.norm()) ** 2, V.shape[1] / len(V)
    report.check(
        "The subspace holds over five times as much of unseen tasks' differences as a random one",
        captured > 5 * by_chance,
        f"{captured:.1%} of their energy, against {by_chance:.1%}",
    )
