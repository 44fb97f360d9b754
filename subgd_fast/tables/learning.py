"""Cross-fitting: each third of the groups judges what the other two have taught."""

from dataclasses import dataclass, replace

import numpy as np

from ..progress import progress_bar
from .blend import Blend, Trial
from .candidates import Candidates
from .networks import Prior, are_worth_learning, learn_pooled
from .rows import Rows
from .trees import Trees

NEW = -1  # in place of a fold, for a group that nothing was learned from

_FOLDS, _CENTERING_ROWS = 3, 2000
_SIZES = 0, 1, 2, 3, 5, 10, 20, 50, 100, 200
# A size is tried if this share of the groups with several rows, and a dozen of them or else half,
# is a fifth longer.
_LEAST_SHARE, _LEAST_GROUPS = 0.1, 12
_SUPPORT_ROWS, _QUERY_ROWS, _REPEATS = 12_000, 48, 8  # of all episodes of a size; of one; a group's


@dataclass(frozen=True)
class Learned:
    """All that stays as it is when rows are added."""

    trees: list[Trees]  # one for each fold, learned without it
    candidates: Candidates
    blend: Blend

    def with_trees(self, x: np.ndarray, folds: np.ndarray) -> np.ndarray:
        return _with_trees(self.trees, x, folds)

    def predict(self, supports: Rows, queries: Rows, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Each query row's prediction, and half the width of its interval."""
        shares = self.blend.weights_at(supports.counts)
        used = np.flatnonzero(shares.any(axis=0))
        wanted = [self.blend.names[place] for place in used]
        means, variances = self.candidates.predict(supports, queries, wanted)
        by_row = shares[:, used][queries.owners], supports.counts[queries.owners]
        return self.blend.combine(np.stack([*means.values()], axis=1), variances, *by_row, level)


def folds_of(rows: Rows) -> np.ndarray:
    return np.arange(len(rows)) % _FOLDS


def learn(rows: Rows, in_order: bool, seed: int, progress: bool | None) -> tuple[Learned, Rows]:
    """Also returns the rows with the trees' prediction. Their groups must be in random order."""
    folds, random = folds_of(rows), np.random.default_rng(seed)
    splits = [
        (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)
    ]
    trees, networks, priors, judged = [], [], [], []
    with progress_bar("fitting", 3 * len(splits), " stages", progress) as bar:
        for known, held_out in splits:
            found = Trees.learn(rows.of_groups(known), rows.of_groups(held_out), seed)
            # Or each fold's level would betray the offsets of the groups that it lacks.
            trees.append(found.centered_on(rows.x[:: 1 + len(rows.x) // _CENTERING_ROWS]))
            bar.update()
        plain, rows = rows, replace(rows, x=_with_trees(trees, rows.x, folds[rows.owners]))
        neural = all(are_worth_learning(rows.of_groups(known)) for known, _ in splits)
        plan = _episodes_by_size(rows, in_order, random)
        for fold, (known, _) in enumerate(splits):
            if neural:
                networks.append(learn_pooled(plain.of_groups(known), seed + fold))
                priors.append(Prior.learn(rows.of_groups(known), in_order, seed + fold))
            bar.update()
        candidates = Candidates.learn(rows, networks, priors)
        for fold, (known, _) in enumerate(splits):
            own = Candidates.learn(rows.of_groups(known), networks[fold:][:1], priors[fold:][:1])
            judged.append(
                [
                    _trial(
                        own, candidates, rows, groups[folds[groups] == fold], size, in_order, random
                    )
                    for size, groups in plan.items()
                ]
            )
            bar.update()
    trials = [_joined([t for t in parts if t]) for parts in zip(*judged, strict=True)]
    return Learned(trees, candidates, Blend.learn(candidates.names(in_order), trials)), rows


def _with_trees(trees: list[Trees], x: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Adds a last input. A known group gets it from the trees that never saw the group, or its own
    rows would look better predicted than its next ones will be."""
    shared = np.zeros(len(x))
    for fold, own in enumerate(trees):
        if (some := (folds == fold) | (folds == NEW)).any():
            shared[some] += own.predict(x[some])
    shared[folds == NEW] /= len(trees)
    return np.concatenate([x, shared[:, None]], axis=1, dtype=np.float32)


def _episodes_by_size(
    rows: Rows, in_order: bool, random: np.random.Generator
) -> dict[int, np.ndarray]:
    """The group of each episode."""
    plan, several = {}, (rows.counts > 1).sum()
    for size in _SIZES:
        groups = np.flatnonzero(rows.counts >= size + max(1, size // 5))
        if len(groups) >= max(2, _LEAST_SHARE * several, min(_LEAST_GROUPS, several / 2)):
            repeated = np.tile(random.permutation(groups), 1 if in_order else _REPEATS)
            plan[size] = repeated[: _SUPPORT_ROWS // (size + 12)]
    return plan


def _trial(
    judged: Candidates,
    served: Candidates,
    rows: Rows,
    groups: np.ndarray,
    size: int,
    in_order: bool,
    random: np.random.Generator,
) -> Trial | None:
    """In order, a group shows its first rows, and is asked for any later ones. The variances are
    those that will be served, since it is their scale that is to be found."""
    if not len(groups):
        return None
    shown, asked = [], []
    for start, count in zip(rows.starts[groups], rows.counts[groups], strict=True):
        first = size if in_order else 0
        drawn = random.choice(count - first, min(count, size + _QUERY_ROWS) - first, replace=False)
        places = start + np.concatenate([np.arange(first), first + drawn])
        shown.append(places[:size])
        asked.append(places[size:])
    supports, queries = rows.in_groups(shown), rows.in_groups(asked)
    means = judged.predict(supports, queries, judged.names(in_order))[0]
    variances = served.predict(supports, queries, ())[1]
    return Trial(size, np.stack([*means.values()], 1) - queries.y[:, None], variances, queries.w)


def _joined(parts: list[Trial]) -> Trial:
    sizes, *arrays = zip(*parts, strict=True)
    return Trial(sizes[0], *map(np.concatenate, arrays))
