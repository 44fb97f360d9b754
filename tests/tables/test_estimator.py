import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import subgd_fast as sg
from subgd_fast.tables.history import MOST_USED
from subgd_fast.validation import grouped_peers as peers

from ..helpers import ROOT

pytestmark = pytest.mark.usefixtures("one_thread")


def shown(estimator, rows):
    return estimator.update(rows, rows["y"], groups=rows["sensor"])


def asked(estimator, rows, **options):
    return estimator.predict(rows, groups=rows["sensor"], **options)


def offsets(count=5, rows=30, seed=0):
    """y = 2 x + the group's offset. Five groups are too few for networks, so it fits at once."""
    random, group = np.random.default_rng(seed), np.repeat(np.arange(count), rows)
    x = random.normal(size=len(group))
    y = 2 * x + 3 * random.normal(size=count)[group] + 0.1 * random.normal(size=len(group))
    return pd.DataFrame({"g": group, "x": x}), y


@pytest.mark.filterwarnings("ignore:fit got no groups", "ignore:Skipping check")
def test_scikit_learns_checks():
    check_estimator(sg.FewShotRegressor())


def test_pipelines_and_cross_validation_by_group():
    X, y = offsets()
    x, groups = X[["x"]].to_numpy(), X["g"].to_numpy()
    pipeline = make_pipeline(StandardScaler(), sg.FewShotRegressor(0))
    pipeline.fit(x, y, fewshotregressor__groups=groups)
    assert np.std(pipeline.predict(x, groups=groups) - y) < 0.15
    with sklearn.config_context(enable_metadata_routing=True):
        assert pipeline.fit(x, y, groups=groups).score(x, y, groups=groups) > 0.99
        options = {"params": {"groups": groups}, "cv": GroupKFold(5), "return_estimator": True}
        found = cross_validate(pipeline, x, y, **options)
    assert [len(each[-1].groups_) for each in found["estimator"]] == [4] * 5
    with pytest.warns(UserWarning, match="got no groups"):
        pipeline.fit(x, y)


def test_it_beats_the_mixed_model_and_its_intervals_hold(fitted, known, new):
    def part(rows):
        x = rows[["x0", "x1", "x2"]].to_numpy()
        return peers.Part(x, rows["y"].to_numpy(), rows["sensor"].to_numpy(str))

    new = new.assign(
        time=np.random.default_rng(0)
        .permuted(new["time"].to_numpy().reshape(-1, 50), axis=1)
        .ravel()
    )
    mixed, queries, widths = peers.mixed_model(part(known)), new[new["time"] >= 20], []
    for size in (0, 1, 5, 20):
        supports = new[new["time"] < size]
        estimator = shown(copy.deepcopy(fitted), supports)
        mean, std = asked(estimator, queries, return_std=True)
        assert 0.85 < (np.abs(mean - queries["y"]) < 1.645 * std).mean() < 0.95
        _, lower, upper = estimator.predict_interval(queries, groups=queries["sensor"], level=0.5)
        assert 0.42 < queries["y"].between(lower, upper).mean() < 0.58
        theirs = np.mean((mixed(part(supports), part(queries)) - queries["y"]) ** 2)
        assert np.mean((mean - queries["y"]) ** 2) < (0.8 if size else 1) * theirs
        widths.append(std.mean())
    assert widths == sorted(widths, reverse=True)


def test_an_update_changes_its_own_groups_alone_however_it_is_cut(fitted, known, new):
    own, other = new[:30], known[:30]
    before, at_once = asked(fitted, other), shown(copy.deepcopy(fitted), own[:10])
    assert_array_equal(asked(fitted, own), fitted.predict(own))  # the population's
    for rows in (own[:3], own[3:4], own[4:10]):
        asked(shown(fitted, rows), own)
    assert_array_equal(asked(fitted, own), asked(at_once, own))
    assert_array_equal(asked(fitted, other), before)
    assert np.abs(asked(shown(fitted, other.assign(y=other["y"] + 2)), other) - before).mean() > 0.5
    assert (fitted.groups_["new s0"], fitted.groups_["s0"]) == (10, 60)


def test_rows_and_columns_may_come_in_any_order(fitted, known, new):
    rows = pd.concat([known[:90], new[:60]], ignore_index=True)
    mixed_up = rows.sample(frac=1, random_state=0)
    assert_allclose(
        asked(fitted, mixed_up.iloc[:, ::-1]), asked(fitted, rows)[mixed_up.index], atol=1e-4
    )
    array = rows[["x0", "x1", "x2"]].to_numpy()
    assert_array_equal(fitted.predict(array, groups=list(rows["sensor"])), asked(fitted, rows))
    assert asked(fitted, rows[:0]).shape == (0,)


def test_a_failed_update_adds_nothing(fitted, new):
    before, rows = fitted.groups_, new[:100].astype({"x1": object})
    rows.loc[70, "x1"] = "broken"
    with pytest.raises(sg.InputError, match="'x1' has 'broken' in row 70"):
        shown(fitted, rows)
    assert fitted.groups_ == before


def test_threads_get_the_answers_of_one(fitted, new):
    groups = [rows for _, rows in new[:600].groupby("sensor")]
    alone = copy.deepcopy(fitted)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda rows: asked(shown(fitted, rows[:5]), rows), groups))
    assert_allclose(found, [asked(shown(alone, rows[:5]), rows) for rows in groups], atol=1e-6)


def test_a_file_and_a_pickle_hold_everything(fitted, known, new, tmp_path):
    rows = pd.concat([known[:40], new[:120].replace({"new s0": "007", "new s1": "=ü\0"})])
    shown(fitted, rows[40:95]).save(tmp_path / "model")
    copies = sg.FewShotRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))
    expected = asked(shown(fitted, rows[::7]), rows, return_std=True)
    for each in copies:
        assert_array_equal(asked(shown(each, rows[::7]), rows, return_std=True), expected)
        assert (each.groups_, each.summary()) == (fitted.groups_, fitted.summary())
        assert (each.random_state, list(each.feature_names_in_)) == (0, ["x0", "x1", "x2"])


def test_version_1_opens():
    estimator = sg.FewShotRegressor.load(ROOT / "tests/data/regressor_v1.safetensors")
    rows = pd.read_csv(ROOT / "tests/data/regressor_v1_expected.csv")
    found = estimator.update(rows[-3:], rows["y"][-3:]).predict_interval(rows)
    assert_allclose(np.transpose(found), rows[["prediction", "lower", "upper"]], atol=2e-3)


def test_damaged_files_are_refused(fitted, tmp_path):
    fitted.save(path := tmp_path / "model")
    data, tensors = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "checksum"}
    for damaged in (data[:-9], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], b""):
        path.write_bytes(damaged)
        with pytest.raises(sg.InputError, match="damaged"):
            sg.FewShotRegressor.load(path)
    for name in ("rows.x", "linear.varying", "prior.1.base", "blend.weights", "groups.folds"):
        save_file({**tensors, name: tensors[name][1:]}, path, metadata)
        with pytest.raises(sg.InputError, match="damaged"):
            sg.FewShotRegressor.load(path)
    save_file(tensors, path, {**metadata, "format_version": "2"})
    with pytest.raises(sg.InputError, match="Upgrade"):
        sg.FewShotRegressor.load(path)


def test_the_summary_says_whether_adapting_helps(fitted):
    errors = fitted.errors_["FewShotRegressor"]
    assert list(errors.index) == [0, 1, 2, 3, 5, 10, 20]
    assert 0.2 < errors[20] < 0.7 * errors[0]  # the noise is 0.2
    assert "Adapting helps" in fitted.summary()
    assert_array_equal(fitted.plot().axes[0].lines[0].get_ydata(), errors)
    X, _ = offsets(rows=300)
    y = X["x"] + np.random.default_rng(1).normal(size=len(X))
    alike = sg.FewShotRegressor(0).fit(X, y, groups="g").summary()
    assert "does not help" in alike
    assert "No priors" in alike


def test_categories_dates_and_gaps_are_used():
    X, y = offsets(rows=200)
    random = np.random.default_rng(1)
    X["kind"] = random.choice(["007", "7", "b"], len(X))
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 90, len(X)), "D")
    X["gappy"] = pd.array(random.choice([1, 2, None], len(X)), "Int64")
    X["constant"], X["empty"] = 5, np.nan
    y = y + 2 * (X["kind"] == "007") + 2 * (X["day"].dt.day_of_week == 6) + 2 * X["gappy"].isna()
    estimator = sg.FewShotRegressor(0).fit(X[::2], y[::2], groups="g")
    assert np.std(estimator.predict(X[1::2]) - y[1::2]) < 0.35
    as_text = X.astype("string").assign(constant=1e9, empty=3)
    assert_allclose(estimator.predict(as_text), estimator.predict(X), atol=1e-6)
    wild = X[:2].assign(x=[1e30, -1e30], kind="unheard of", day=pd.Timestamp("2200-01-01"))
    assert np.abs(estimator.predict(wild)).max() < 25


def test_units_do_not_matter():
    X, y = offsets()
    plain = sg.FewShotRegressor(0).fit(X, y, groups="g").predict(X, return_std=True)
    X["x"] = 1e9 + 1e3 * X["x"]
    mean, std = sg.FewShotRegressor(0).fit(X, 1e-12 * y, groups="g").predict(X, return_std=True)
    assert_allclose([1e12 * mean, 1e12 * std], plain, atol=1e-3)


def test_weights_count_by_their_ratios_and_zero_leaves_a_row_out():
    X, y = offsets(count=9, rows=12)
    bad = np.arange(len(y)) % 4 == 0

    def predictions(rows, weights):
        estimator = sg.FewShotRegressor(0)
        return estimator.fit(X[rows], (y + 5 * bad)[rows], weights, groups="g").predict(X)

    every = np.ones(len(y), bool)
    assert_array_equal(predictions(every, 7.0 * ~bad), predictions(~bad, None))
    assert np.abs(predictions(every, np.where(bad, 1e-4, 1)) - y).mean() < 0.2


@pytest.mark.parametrize("lengths", [[1] * 40, [1] * 30 + [20] * 8, [1, 1], [2, 50], [2] * 7])
def test_short_groups(lengths):
    X, y = offsets(len(lengths), max(lengths))
    kept = X.groupby("g").cumcount() < np.array(lengths)[X["g"]]
    estimator = sg.FewShotRegressor(0).fit(X[kept], y[kept], groups="g")
    mean, std = estimator.predict(X[kept], return_std=True)
    assert np.isfinite(std).all()
    assert np.std(mean - y[kept]) < np.std(y[kept])


@pytest.mark.parametrize("slope", [0, 2])
def test_targets_without_noise(slope):
    X, _ = offsets(count=9, rows=12)
    y = 4 + slope * (X["x"] + X["g"])
    assert_allclose(sg.FewShotRegressor(0).fit(X, y, groups="g").predict(X), y, atol=0.02)


def test_in_time_order_the_latest_rows_count_and_drift_widens_the_intervals():
    X, y = offsets(rows=150)
    X["t"], random = X.groupby("g").cumcount(), np.random.default_rng(1)
    y = y + 0.3 * random.normal(size=(5, 150)).cumsum(axis=1).ravel()
    at_random = sg.FewShotRegressor(0).fit(X, y, groups="g")
    mixed_up = X.sample(frac=1, random_state=0)
    in_order = sg.FewShotRegressor(0).fit(mixed_up, y[mixed_up.index], groups="g", order="t")
    as_given = sg.FewShotRegressor(0).fit(X, y, groups="g", order="time")
    assert_allclose(in_order.errors_, as_given.errors_, rtol=1e-4)
    assert in_order.errors_.iloc[5, 0] > 1.3 * at_random.errors_.iloc[5, 0]

    long = pd.DataFrame({"g": "new", "x": 0.0, "t": np.arange(3 * MOST_USED)[::-1]})
    level = np.where(long["t"] < 2 * MOST_USED, -3, 3) + 0.1 * random.normal(size=len(long))
    assert in_order.update(long, level).predict(long[:1]) == pytest.approx(3, abs=0.5)


def test_fitting_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    X, y = offsets(count=6, rows=6)
    assert "learned priors" in sg.FewShotRegressor(0).fit(X, y, groups="g").errors_
    assert torch.equal(torch.get_rng_state(), before[0])
    assert_array_equal(np.random.get_state()[1], before[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": "G"}, "no column 'G'. Did you mean 'g'"),
        ({"groups": ["a"] * 150}, "single group 'a'"),
        ({"groups": ["a", None] * 75}, "nothing in row 1. Every row needs a group"),
        ({"groups": [1, 2]}, "150 rows and groups has 2"),
        ({"y": [np.nan] * 150}, "needs a target"),
        ({"sample_weight": [-1] * 150}, "0 or more"),
        ({"order": ["soon"] * 150}, "'soon' in row 0"),
        ({"X": np.zeros((150, 1001)), "groups": [0, 1] * 75}, "limit is 1,000"),
    ],
)
def test_bad_input(change, message):
    X, y = offsets()
    with pytest.raises(sg.InputError, match=message):
        sg.FewShotRegressor().fit(**{"X": X, "y": y, "groups": "g", **change})


def test_later_calls_remember_the_columns_and_the_usual_weight():
    X, y = offsets()
    estimator = sg.FewShotRegressor(0).fit(X.assign(w=1e5), y, "w", groups=X["g"])
    assert np.std(estimator.predict(X) - y) < 0.15
    new = X[:30].assign(g="new")
    assert np.abs(estimator.update(new[:5], y[:5]).predict(new) - y[:30]).mean() < 0.15


def test_a_stray_target_is_left_out_but_no_tail_or_group():
    X, y = offsets()
    stray = np.arange(len(y)) == 40
    with pytest.warns(sg.SubGDWarning, match="9999 in row 40"):
        estimator = sg.FewShotRegressor(0).fit(X, np.where(stray, 9999, y), groups="g")
    without = sg.FewShotRegressor(0).fit(X[~stray], y[~stray], groups="g").predict(X)
    with pytest.warns(sg.SubGDWarning, match="-9999 in row 0"):
        assert_array_equal(estimator.update(X[:1], [-9999]).predict(X), without)
    assert estimator.update(X[:5].assign(g="far"), y[:5] + 9999).groups_["far"] == 5
    assert sum(estimator.fit(X, np.exp(y), groups="g").groups_.values()) == len(y)


def test_unknown_values_widen_the_intervals():
    X, y = offsets()
    X["kind"] = np.resize(["a", "b"], len(X))
    estimator = sg.FewShotRegressor(0).fit(X, y := y + 4 * (X["kind"] == "a"), groups="g")
    for rows in (X, X.assign(x=np.nan), X.assign(kind="c")):
        _, lower, upper = estimator.predict_interval(rows)
        assert y.between(lower, upper).mean() > 0.8
        assert np.mean(upper - lower) < (1 if rows is X else 9)


@pytest.mark.parametrize("count", [3, 5])
def test_a_new_group_among_few_gets_an_interval_like_their_spread(count):
    for seed in range(6):
        X, y = offsets(count, seed=seed)
        estimator = sg.FewShotRegressor(0).fit(X, y, groups="g")
        std = estimator.predict(X.assign(g="new"), return_std=True)[1].mean()
        assert 0.7 < std / np.std(y - 2 * X["x"]) < 4
