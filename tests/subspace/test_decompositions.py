"""The three methods, the choice among them, and learn_subspace."""

import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from tqdm import tqdm

import subgd_fast as sg
from subgd_fast.ranks import Ranks
from subgd_fast.subspace import decomposition
from subgd_fast.subspace.planning import Options, choose_strategy
from subgd_fast.subspace.share import Share
from subgd_fast.subspace.sources import MatrixSource, Reader

from ..helpers import (
    assert_near,
    base_of,
    flat,
    least_memory,
    mlp,
    regression_tasks,
    with_singular_values,
)

SPECTRA = {
    "1/k": 1 / torch.arange(1, 301).double(),
    "1/√k": torch.arange(1, 301).double() ** -0.5,
    "geometric": 0.95 ** torch.arange(300).double(),
}


def missed_share(space, D):
    best = torch.linalg.svdvals(D.double())[: space.rank].square().sum()
    return float(1 - (D.double() @ space.basis().double()).square().sum() / best)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    ("method", "allowed"), [("exact", 1e-6), ("randomized", 0.001), ("sketch", 0.02)]
)
def test_captured_energy_on_a_decaying_spectrum(backend, spectrum, method, allowed):
    D = with_singular_values(SPECTRA[spectrum], 2000).float()
    space = sg.Subspace.from_deltas(
        D, base_of(2000), 16, method=method, backend=backend, memory="8MB"
    )
    assert missed_share(space, D) < allowed
    assert_near(space.basis().T @ space.basis(), torch.eye(16))
    assert_near(space.mean_delta, D.double().mean(0))
    assert space.trace == pytest.approx(float(D.double().square().sum()) / 300, rel=1e-5)
    assert (space.method, space.task_count) == (method, 300)


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
@pytest.mark.parametrize("shape", [(90, 700), (90, 40)])
def test_every_method_is_exact_on_low_rank_differences(method, shape):
    D = torch.randn(shape[0], 5) @ torch.randn(5, shape[1]) + 1
    space = sg.Subspace.from_deltas(D, base_of(shape[1]), 6, method=method)
    V = space.basis()
    assert_near((V * space.eigenvalues) @ V.T, D.double().T @ D.double() / 90)
    for count, rank in space.contents.growth:
        expected = sg.Subspace.from_deltas(D[:count], base_of(shape[1])).effective_rank
        assert rank == pytest.approx(expected, rel=1e-3)
    assert (space.contents.growth[0][0], space.contents.growth[-1][0]) == (1, 90)


@pytest.mark.parametrize("method", ["randomized", "sketch"])
@pytest.mark.parametrize("power", [1.3, 2, 3.5])  # σ₃₂/σ₁ goes from 10⁻² to 5 · 10⁻⁶
def test_float32_passes_lose_no_direction_of_a_steep_spectrum(method, power):
    values = torch.arange(1, 401).double() ** -power
    D = with_singular_values(values, 600).float()
    V = sg.Subspace.from_deltas(D, base_of(600), 32, method=method).basis().double()
    torch.testing.assert_close(V.T @ V, torch.eye(32).double(), rtol=0, atol=1e-5)
    torch.testing.assert_close((D.double() @ V).norm(dim=0), values[:32], rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("power", "iterations", "passes"),
    [(1, None, [3]), (0.25, None, range(4, 8)), (0.25, 1, [3]), (1, 3, [5]), (3, None, [4])],
)
def test_the_randomized_method_takes_the_passes_it_needs(power, iterations, passes, monkeypatch):
    D = with_singular_values(torch.arange(1, 301).double() ** -power, 400).float()
    bar = tqdm(file=io.StringIO())
    monkeypatch.setattr(
        decomposition, "progress_bar", lambda _, total, *rest: bar.reset(total) or nullcontext(bar)
    )
    space = sg.Subspace.from_deltas(D, base_of(400), 8, method="randomized", iterations=iterations)
    assert bar.n == bar.total
    assert bar.n / D.numel() in passes
    assert iterations or missed_share(space, D) < 0.001


@pytest.mark.parametrize("method", ["randomized", "sketch"])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float64, 1), (torch.bfloat16, 1), (torch.float32, 1e-12), (torch.float32, 1e12)],
)
def test_the_approximate_methods_take_any_type_and_scale(method, dtype, scale):
    D = (scale * with_singular_values(SPECTRA["1/k"], 400)).to(dtype)
    with torch.autocast("cpu"):
        space = sg.Subspace.from_deltas(D.T.contiguous().T, base_of(400), 4, method=method)
    assert missed_share(space, D) < 0.001
    assert_near(space.basis().T @ space.basis(), torch.eye(4))


def test_power_iterations_help_and_the_seed_decides():
    D = with_singular_values(SPECTRA["1/√k"], 500).float()

    def run(**options):
        return sg.Subspace.from_deltas(
            D, base_of(500), 8, method="randomized", oversampling=2, **options
        )

    assert missed_share(run(iterations=6), D) < missed_share(run(iterations=1), D) / 5
    assert torch.equal(run(seed=1).basis(), run(seed=1).basis())
    assert not torch.equal(run(seed=1).basis(), run(seed=2).basis())


@pytest.mark.parametrize(
    ("tasks", "options", "method", "reason"),
    [
        (256, {"rank": 32}, "exact", "cheap"),
        (5000, {"rank": 32}, "randomized", "costs far less"),
        (1100, {"rank": 32}, "randomized", "about 1/3"),
        (1100, {"rank": 128}, "exact", "cheap"),
        (5000, {}, "exact", "all directions"),
        (1000, {"rank": 4, "memory": "20MB"}, "randomized", "does not fit"),
    ],
)
def test_auto_says_why(tasks, options, method, reason):
    source = MatrixSource(torch.empty(tasks, 10**9, device="meta"))
    strategy = choose_strategy(source, Options(**options), Share(source.size))
    assert (strategy.method, reason in strategy.reason) == (method, True)


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_bad_values_and_budgets(method):
    D, base = torch.randn(70, 300), base_of(300)
    least = least_memory(
        lambda memory: sg.Subspace.from_deltas(D, base, 4, method=method, memory=memory)
    )
    assert sg.Subspace.from_deltas(D, base, 4, method=method, memory=least).rank == 4
    with pytest.raises(sg.InputError, match="All differences are zero"):
        sg.Subspace.from_deltas(0 * D, base, 4, method=method)
    D[65, 299] = torch.nan
    with pytest.raises(sg.InputError, match="tasks 65 are not finite"):
        sg.Subspace.from_deltas(D, base, 4, method=method)


def test_a_sketch_takes_any_number_of_rows_in_constant_memory():
    D = with_singular_values(SPECTRA["1/k"], 500).float()
    sketch = sg.Sketch(base_of(500), 8)
    nbytes = sketch.nbytes
    for rows in (D[:0], D[0], D[1:9].double(), D[9:200]):
        sketch.update(rows)
    assert sketch.subspace().task_count == 200
    with pytest.raises(sg.InputError, match="not finite"):
        sketch.update(torch.cat([D, torch.full((1, 500), torch.inf)]))
    sketch.update(D[200:])
    assert (sketch.task_count, sketch.nbytes) == (300, nbytes)
    assert_near(sketch.subspace().mean_delta, D.mean(0))
    assert 0 < missed_share(sketch.subspace(), D) <= sketch.error_bound < 0.1


def test_the_error_bound_holds_for_an_order_that_defeats_the_sketch():
    # The strongest direction arrives in pieces, each too weak to be kept.
    D = torch.cat([torch.eye(50)[:4], 0.3 * torch.eye(50)[49].expand(200, -1)])
    sketch = sg.Sketch(base_of(50), 2, oversampling=2)
    sketch.update(D)
    assert 0.8 < missed_share(sketch.subspace(), D) <= sketch.error_bound
    narrower = sketch.subspace().truncate(1)
    assert sketch.error_bound < missed_share(narrower, D) <= narrower.error_bound < 1


def test_the_error_bound_counts_what_a_saved_subspace_had_dropped():
    D, base = torch.eye(4, 50) * torch.tensor([2.0, 2, 1, 1])[:, None], base_of(50)
    sketch = sg.Sketch.from_subspace(sg.Subspace.from_deltas(D, base, 2), base, rank=4)
    assert sketch.error_bound == pytest.approx(2 / 10)


def test_a_sketch_is_analysed_once_after_each_update(monkeypatch):
    sketch, passes, gram = sg.Sketch(base_of(50), 2, oversampling=2), [], Reader.gram
    sketch.update(torch.randn(10, 50))
    monkeypatch.setattr(Reader, "gram", lambda reader: passes.append(None) or gram(reader))
    before = sketch.error_bound
    assert (sketch.error_bound, sketch.subspace().error_bound, len(passes)) == (before, before, 1)
    sketch.update(100 * torch.randn(1, 50))
    assert sketch.error_bound < before / 100


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
@pytest.mark.parametrize("size", [5, 50])
def test_every_method_records_that_its_rows_were_increments(method, size):
    space = sg.Subspace.from_deltas(torch.randn(4, 3, size), base_of(size), 2, method=method)
    assert (space.task_count, space.contents.rows_per_task) == (12, 3)


def test_a_sketch_needs_as_many_tasks_as_its_rank():
    sketch = sg.Sketch(base_of(50), 3)
    sketch.update(torch.randn(2, 50))
    with pytest.raises(sg.InputError, match="above the number of tasks, 2"):
        sketch.subspace()


def test_tasks_can_be_added_to_a_saved_subspace(tmp_path):
    model = mlp()
    size = len(flat(model))
    D = with_singular_values(SPECTRA["1/k"][:100], size).float()
    # The saved one lists the layers in another order, as one from checkpoints may.
    backwards = nn.ModuleDict(list(model.named_children())[::-1])
    layers = D[:60].split([32, 72, 72, 9], dim=1)
    sg.Subspace.from_deltas(torch.cat(layers[::-1], 1), backwards, 10, scaling="max").save(
        tmp_path / "s"
    )
    sketch = sg.Sketch.from_subspace(sg.Subspace.load(tmp_path / "s"), model)
    sketch.update(D[60:])
    space = sketch.subspace()
    assert (space.task_count, space.rank, float(space.weights[0])) == (100, 10, 1)
    assert space.trace == pytest.approx(float(D.square().sum()) / 100)
    assert_near(space.mean_delta, D.mean(0))
    assert missed_share(space, D) < min(0.01, space.error_bound)


@pytest.mark.parametrize("record_every", [None, 10])
def test_learn_subspace_never_holds_all_differences(monkeypatch, record_every):
    model, tasks = mlp(), regression_tasks([20] * 60)
    settings = {"steps": 20, "lr": 1e-2, "batch_size": 8, "record_every": record_every}
    tuned = sg.finetune(model, tasks, mse_loss, **settings)
    D = tuned.deltas if record_every is None else tuned.increments.flatten(0, 1)
    chunks, update = [], sg.Sketch.update

    def watched(self, rows):
        assert len(rows) <= 30
        assert all(earlier() is None for earlier in chunks)
        chunks.append(weakref.ref(rows))
        update(self, rows)

    monkeypatch.setattr(sg.Sketch, "update", watched)
    space = sg.learn_subspace(model, tasks, mse_loss, **settings, rank=4, memory="300KB")
    assert space.task_count == len(D)
    assert missed_share(space, D) < 0.01


def test_learn_subspace_leaves_out_a_diverged_task_and_checks_first():
    model, tasks = nn.Linear(3, 1), regression_tasks([6] * 4)
    tasks[2] = (1e4 * tasks[2][0], tasks[2][1])
    with pytest.warns(sg.SubGDWarning, match="are left out"):
        assert (
            sg.learn_subspace(model, tasks, mse_loss, 9, 0.1, rank=2, optimizer="sgd").task_count
            == 3
        )
    with pytest.raises(sg.InputError, match="above the number of tasks"):
        sg.learn_subspace(mlp(), tasks, mse_loss, 10**6, rank=5)
    least_memory(
        lambda memory: sg.learn_subspace(mlp(), tasks, mse_loss, 10**6, rank=2, memory=memory)
    )


def test_a_share_that_an_earlier_release_pickled_keeps_its_processes():
    share = Share.__new__(Share)
    share.__setstate__({"size": 200, "ranks": Ranks(1, 2)})
    assert share == Share(200, Ranks(1, 2))


def test_a_sketch_that_was_pickled_without_a_share_goes_on():
    model, deltas = torch.nn.Linear(9, 2), torch.randn(6, 20)
    sketch = sg.Sketch(model, 2)
    sketch.update(deltas[:3])
    del sketch._rows.share
    sketch = pickle.loads(pickle.dumps(sketch))
    sketch.update(deltas[3:])
    assert_near(sketch.subspace().basis(), sg.Subspace.from_deltas(deltas, model, 2).basis())


@pytest.mark.parametrize("power", [0.5, 1, 3])
def test_the_randomized_method_in_the_least_memory_of_the_first_release(power):
    sigma = torch.arange(1, 601.0).double() ** -power
    D, model = with_singular_values(sigma, 640).float().repeat(2, 1), base_of(640)
    space = sg.Subspace.from_deltas(D, model, 32, method="randomized", memory="10MB")
    captured = (D.double() @ space.basis().double()).square().sum() / 2
    assert 0.998 < captured / sigma[:32].square().sum() < 1 + 1e-5
