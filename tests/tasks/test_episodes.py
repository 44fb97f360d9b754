import numpy as np
import pytest
import torch

import subgd_fast as sg

from .test_forms import Rows

ROWS = torch.arange(10)


def test_in_time_order_and_in_the_form_of_the_task():
    tasks = {"pair": ((ROWS, ROWS.numpy()), ROWS), "batch": {"ids": ROWS}, "rows": Rows(ROWS, ROWS)}
    episodes = sg.make_episodes(tasks, 3, 4, order="time")
    (((a, b), y), query) = episodes["pair"]
    assert (a.tolist(), type(b), y.tolist()) == ([0, 1, 2], np.ndarray, [0, 1, 2])
    assert query[1].tolist() == episodes["batch"][1]["ids"].tolist() == [3, 4, 5, 6]
    assert tasks["rows"].read == []
    assert [int(x) for x, _ in episodes["rows"][1]] == [3, 4, 5, 6]
    assert sg.make_episodes([(ROWS, ROWS)], 3, order="time")[0][1][0].tolist() == [*range(3, 10)]


def test_at_random_every_sample_is_drawn_as_often_and_only_once():
    episodes = sg.make_episodes({"a": (ROWS, -ROWS)}, 3, repeats=1000)
    assert list(episodes)[:2] == ["a #1", "a #2"]
    for (x, y), (rest, _) in episodes.values():
        assert torch.equal(x, -y)
        assert torch.equal(torch.cat([x, rest]).sort().values, ROWS)
    counts = torch.cat([x for (x, _), _ in episodes.values()]).bincount()
    assert counts.tolist() == pytest.approx([300] * 10, rel=0.2)


def test_the_seed_and_the_position_decide():
    def supports(count, seed):
        return [x.tolist() for (x, _), _ in sg.make_episodes([(ROWS, ROWS)] * count, 5, seed=seed)]

    assert supports(3, 0)[:2] == supports(2, 0) != supports(2, 1)
    assert supports(2, 0)[0] != supports(2, 0)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 10}, "task 'a' has 10 samples, and an episode takes 11"),
        ({"shots": 5, "queries": 6}, "takes 11"),
        ({"shots": 0}, "shots must be"),
        ({"shots": 2, "order": "time", "repeats": 2}, "only one episode"),
        ({"shots": 2, "order": "newest"}, "order='newest'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(sg.InputError, match=message):
        sg.make_episodes({"a": (ROWS, ROWS)}, **options)


@pytest.mark.parametrize("order", ["random", "time"])
def test_weights_follow_their_samples(order):
    weights = (ROWS * (ROWS % 3 > 0)).float()
    episodes, cut = sg.make_episodes([(ROWS, ROWS)] * 2, 2, weights={0: weights}, order=order)
    assert [x.tolist() for x, _ in episodes[0]] == [w.tolist() for w in cut[0]]
    assert torch.cat(cut[0]).sort().values.tolist() == [1, 2, 4, 5, 7, 8]
    assert cut[1] is None
