"""The ways to predict a group from its own rows, which the estimator weighs against each other."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from .mixed import MixedModel
from .networks import Pooled, Prior, Priors
from .rows import Rows

MIXED, TREES, MIXED_TREES = "linear mixed model", "trees + offset", "mixed model on trees"
RECENT, NETWORK, PRIOR = "trees + recent offset", "network + offset", "learned priors"

_FADING = 0.85  # of a row's weight in the recent offset, with each later row


@dataclass(frozen=True)
class Candidates:
    """They take rows whose last input is the trees' prediction."""

    linear: MixedModel
    on_trees: MixedModel
    trees_offset: MixedModel
    # A table with too few groups has none of the following.
    network_offset: MixedModel | None = None
    pooled: Pooled | None = None
    priors: Priors | None = None

    @classmethod
    def learn(cls, rows: Rows, networks: list[np.ndarray], priors: list[Prior]) -> "Candidates":
        simple = cls(
            MixedModel.learn(_plain(rows)),
            MixedModel.learn(rows),
            MixedModel.learn(_by_trees(rows), slopes=False),
        )
        if not priors:
            return simple
        pooled = Pooled(networks)
        return replace(
            simple,
            network_offset=MixedModel.learn(_by_networks(pooled, rows), slopes=False),
            pooled=pooled,
            priors=Priors.for_groups_like(rows, priors),
        )

    def names(self, in_order: bool) -> list[str]:
        return [
            MIXED,
            TREES,
            MIXED_TREES,
            *[RECENT] * in_order,
            *[NETWORK, PRIOR] * bool(self.priors),
        ]

    def predict(
        self, supports: Rows, queries: Rows, wanted: Collection[str]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The wanted candidates' predictions, and the variance under one of them."""
        mean, variance = self.on_trees.predict(supports, queries)
        means = {MIXED_TREES: mean}
        if MIXED in wanted:
            means[MIXED] = self.linear.predict(_plain(supports), _plain(queries)).mean
        if TREES in wanted:
            means[TREES] = self.trees_offset.predict(_by_trees(supports), _by_trees(queries)).mean
        if RECENT in wanted:
            ages = supports.counts.cumsum()[supports.owners] - 1 - np.arange(len(supports.y))
            recent = replace(_by_trees(supports), w=supports.w * _FADING**ages)
            means[RECENT] = self.trees_offset.predict(recent, _by_trees(queries)).mean
        if NETWORK in wanted and self.network_offset and self.pooled:
            pooled = (_by_networks(self.pooled, rows) for rows in (supports, queries))
            means[NETWORK] = self.network_offset.predict(*pooled).mean
        if PRIOR in wanted and self.priors:
            means[PRIOR] = self.priors.predict(supports, queries)
        return {name: means[name] for name in wanted}, variance


def _plain(rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :-1])


def _by_trees(rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, -1:])


def _by_networks(pooled: Pooled, rows: Rows) -> Rows:
    return replace(rows, x=pooled.predict(rows.x[:, :-1])[:, None])
