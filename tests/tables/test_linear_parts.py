"""The mixed models and the blend, against their equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from subgd_fast.tables.blend import Blend, Trial
from subgd_fast.tables.mixed import MixedModel
from subgd_fast.tables.rows import Rows
from subgd_fast.validation import grouped_peers as peers

COVARIANCE, BETA, NOISE = np.array([[1, 0.4], [0.4, 0.25]]), np.array([0.5, -1]), 0.3


def drawn(groups, count, seed):
    random = np.random.default_rng(seed)
    x, b = random.normal(size=(groups, count)), random.multivariate_normal(BETA, COVARIANCE, groups)
    y = b[:, :1] + b[:, 1:] * x + NOISE * random.normal(size=x.shape)
    return Rows(x.reshape(-1, 1), y.ravel(), np.ones(y.size), np.full(groups, count))


def test_both_mixed_models_find_the_truth():
    known, new = drawn(1500, 6, 0), drawn(200, 10, 1)
    model = MixedModel.learn(known)
    assert_allclose(model.covariance, COVARIANCE, atol=0.08)
    assert_allclose([*model.beta, model.noise**0.5], [*BETA, NOISE], atol=0.06)

    is_shown = np.arange(len(new.y)) % 10 < 3
    supports, queries = new.at(is_shown, np.full(200, 3)), new.at(~is_shown, np.full(200, 7))
    S, Q = (np.c_[np.ones(len(r.y)), r.x].reshape(200, -1, 2) for r in (supports, queries))
    K = S @ COVARIANCE @ S.transpose(0, 2, 1) + NOISE**2 * np.eye(3)
    pull = np.linalg.solve(K, (supports.y.reshape(200, 3) - S @ BETA)[..., None])
    true = (Q @ (BETA[:, None] + COVARIANCE @ S.transpose(0, 2, 1) @ pull)).ravel()
    parts = [peers.Part(rows.x, rows.y, rows.owners) for rows in (known, supports, queries)]
    mean, variance = model.predict(supports, queries)
    assert np.std(peers.mixed_model(parts[0])(*parts[1:]) - true) < 0.02
    assert np.std(mean - true) < 0.03
    assert np.mean((mean - queries.y) ** 2 / variance) == pytest.approx(1, abs=0.12)


def test_independent_errors_are_weighed_by_their_precision():
    errors = np.random.default_rng(0).normal(size=(100_000, 3)) * [1, 2, 30]
    blend = Blend.learn(list("abc"), [Trial(0, errors, *np.ones((2, len(errors))))])
    assert_allclose(blend.weights[0], [0.8, 0.2, 0], atol=0.01)
    assert_allclose(blend.errors[0], [0.8, 1, 4, 900], rtol=0.02)
