import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import subgd_fast as sg
from subgd_fast.backends.basis import Tiles
from subgd_fast.sizes import format_size, parse_size

from ..helpers import assert_near, base_of, flat, mlp, random_space, with_singular_values


@given(st.integers(1, 20), st.integers(1, 200))
def test_it_is_the_uncentered_decomposition(tasks, size):
    torch.manual_seed(0)
    D = torch.randn(tasks, size) + 3
    space = sg.Subspace.from_deltas(D, base_of(size))
    V, C = space.basis().double(), D.double().T @ D.double() / tasks
    assert space.rank == min(tasks, size)
    assert_near(V @ torch.diag(space.eigenvalues.double()) @ V.T, C)
    assert_near(V.T @ V, torch.eye(space.rank))
    assert_near(space.mean_delta, D.double().mean(0))
    assert space.trace == pytest.approx(float(C.trace()))
    assert space.task_count == tasks
    assert space.eigenvalues.tolist() == sorted(space.eigenvalues.tolist(), reverse=True)


def test_small_singular_values_are_accurate_over_many_blocks():
    D = with_singular_values(torch.logspace(0, -4, 24).double(), 100_001).float()
    space = sg.Subspace.from_deltas(D, base_of(100_001))
    expected = torch.linalg.svdvals(D.double())
    torch.testing.assert_close((space.spectrum * 24).sqrt(), expected, rtol=1e-6, atol=0)
    assert_near(space.basis().double().T @ space.basis().double(), torch.eye(24), 1e-6)


def test_directions_below_the_noise_floor_are_dropped():
    D = torch.randn(10, 3) @ torch.randn(3, 500)
    assert sg.Subspace.from_deltas(D, base_of(500)).rank == 3
    with pytest.warns(sg.SubGDWarning, match="span only 3") as caught:
        assert sg.Subspace.from_deltas(D, base_of(500), rank=5).rank == 3
    assert caught[0].filename == __file__


def test_effective_rank_weights_and_truncation():
    D = with_singular_values((torch.tensor([8.0, 4, 2, 2]).double() * 4).sqrt(), 100)
    whole = sg.Subspace.from_deltas(D, base_of(100))
    space = whole.truncate(2)
    assert torch.equal(space.basis(), whole.basis()[:, :2])
    assert space.effective_rank == pytest.approx(2**1.75)
    assert space.captured_energy == pytest.approx(0.75)
    root = math.sqrt(2)
    for (weighting, scaling), expected in {
        ("eigenvalue", "sum"): [1 / 2, 1 / 4],
        ("eigenvalue", "none"): [8, 4],
        ("eigenvalue", "max"): [1, 1 / 2],
        ("eigenvalue", "sqrt_n"): [20 / math.sqrt(5), 10 / math.sqrt(5)],
        ("singular", "none"): [2 * root, 2],
        ("singular", "sum"): [root / (1 + root), 1 / (1 + root)],
        ("uniform", "sum"): [1 / 2, 1 / 2],
        ("uniform", "max"): [1, 1],
    }.items():
        assert space.reweight(weighting, scaling).weights.tolist() == pytest.approx(expected)
    assert space.weights.tolist() == pytest.approx([1 / 2, 1 / 4])


@pytest.mark.parametrize(
    ("dtype", "error", "bytes_each"),
    [(torch.bfloat16, 2e-3, 2), (torch.float16, 3e-4, 2), (torch.int8, 7e-3, 1 + 4 / 64)],
)
def test_storage_types(dtype, error, bytes_each):
    space = sg.Subspace.from_deltas(torch.randn(3, 6400), base_of(6400))
    small = space.to(dtype)
    assert (small.dtype, small.nbytes) == (dtype, 6400 * 3 * bytes_each)
    assert 0 < (small.basis() - space.basis()).norm() / space.basis().norm() < error
    assert torch.equal(small.truncate(2).basis(), small.basis()[:, :2])
    assert torch.equal(small.to("float32").basis(), small.basis())


def test_float16_keeps_the_tiny_entries_of_a_huge_model():
    V = (1 + torch.rand(64, 2)) * 1e-6
    assert_near(Tiles.from_dense(V, torch.float16).dense(), V, 5e-4)


def test_int8_scales_follow_the_blocks():
    V = torch.cat([torch.zeros(64, 1), torch.rand(64, 1) * 1e-9, torch.rand(7, 1)])
    stored = Tiles.from_dense(V, torch.int8).dense()
    for block, expected in zip(stored.split(64), V.split(64), strict=True):
        assert_near(block, expected, 0.5 / 126)


def test_the_layout_is_the_trainable_parameters_with_tied_ones_once():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    D = torch.zeros(1, 10)
    D[0, 6] = 1
    space = sg.Subspace.from_deltas(D, model)
    assert space.names == ["0.weight", "0.bias", "1.bias", "2.bias"]
    assert space.energy_by_tensor() == {"0.weight": 0, "0.bias": 0, "1.bias": 1, "2.bias": 0}


def test_the_fingerprint_follows_the_values_and_not_the_strides():
    model = nn.Conv2d(3, 4, 3)
    fingerprint = random_space(model).base_fingerprint
    model.to(memory_format=torch.channels_last)
    assert random_space(model).base_fingerprint == fingerprint
    model.bias.data[0] += 1e-6
    assert random_space(model).base_fingerprint != fingerprint


@pytest.mark.parametrize(
    ("message", "spoil", "options"),
    [
        ("above the number of tasks, 5", None, {"rank": 6}),
        ("at least 1", None, {"rank": 0}),
        ("whole number", None, {"rank": 2.5}),
        ("weighting='square' is unknown", None, {"weighting": "square"}),
        ("no option 'weights'. Use method, memory", None, {"weights": "uniform"}),
        ("cannot be stored as", None, {"dtype": torch.float64}),
        ("tasks 3 are not finite", lambda D: D.index_fill(0, torch.tensor(3), torch.nan), {}),
        ("tasks 0 are not finite", lambda D: D.index_fill(0, torch.tensor(0), torch.inf), {}),
        ("All differences are zero", torch.zeros_like, {}),
        ("columns, but the model has", lambda D: D[:, 1:], {}),
        ("no differences", lambda D: D[:0], {}),
        ("one floating-point tensor", lambda D: D[0], {}),
    ],
)
def test_bad_differences(message, spoil, options):
    model = mlp()
    D = torch.randn(5, len(flat(model)))
    with pytest.raises(sg.InputError, match=message):
        sg.Subspace.from_deltas(spoil(D) if spoil else D, model, **options)


def test_bad_requests_of_a_subspace():
    space = random_space(mlp(), rank=2)
    with pytest.raises(sg.InputError, match="above this subspace's rank"):
        space.truncate(3)
    with pytest.raises(sg.InputError, match="neither a device nor"):
        space.to("int4")
    with pytest.raises(sg.InputError, match=r"index=99\) cannot be used"):
        space.to("cuda:99")


def test_sizes():
    assert [parse_size(s) for s in ("2GB", "1.5 kb", "1MiB", "7", 9)] == [2e9, 1500, 2**20, 7, 9]
    assert [format_size(n) for n in (12, 1000, 1_230_001)] == ["12B", "1KB", "1.3MB"]
    for bad in ("lots", "1,5GB", "-1GB", 0, None):
        with pytest.raises(sg.InputError, match="no amount of memory"):
            parse_size(bad)
