"""Factored and per-tensor subspaces, against the dense form and float64."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import subgd_fast as sg
from subgd_fast.cli.main import main
from subgd_fast.subspace import terms

from ..checkpoint_files import as_safetensors
from ..checkpoints.test_lora import factors, write_adapter
from ..helpers import (
    GPU_BACKENDS,
    OPTIMIZERS,
    assert_near,
    device_for,
    flat,
    flat_grad,
    precondition,
)
from .test_file_format import metadata_of

KINDS = {
    "factored": {"form": "factored"},
    "factored per tensor": {"form": "factored", "per_tensor": True},
    "compressed": {"compress": 5},
    "dense per tensor": {"form": "dense", "per_tensor": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def network():
    layers = {"q": nn.Linear(40, 30), "v": nn.Linear(40, 30), "head": nn.Linear(30, 2)}
    model = nn.ModuleDict({"conv": nn.Conv2d(4, 9, 3), **layers}).requires_grad_(False)
    for name in ("conv.weight", "q.weight", "v.weight", "head.weight"):
        model.get_parameter(name).requires_grad_()
    return model


@pytest.fixture
def family(tmp_path):
    """A model, six adapters of mixed ranks, scales and targets, and their differences."""
    model, folders, rows = network(), [], []
    for task in range(6):
        rank, alpha = 1 + task % 3, 2 + task
        (q, on_q), (v, on_v) = factors("q", rank, 30, 40), factors("v", rank, 30, 40)
        A, B, head = torch.randn(rank, 4, 3, 3), torch.randn(9, rank, 1, 1), torch.randn(2, 30)
        tensors = {"conv.lora_A.weight": A, "conv.lora_B.weight": B, **q}
        tensors |= (v if task % 2 else {}) | ({"head.weight": head} if task else {})
        folders.append(write_adapter(tmp_path / f"a{task}", tensors, r=rank, lora_alpha=alpha))
        products = B.flatten(1) @ A.flatten(1), on_q, on_v * (task % 2)
        parts = *(alpha / rank * part for part in products), (head - model.head.weight) * bool(task)
        rows.append(torch.cat([part.detach().double().flatten() for part in parts]))
    return model, folders, torch.stack(rows)


def covariance(space):
    V = space.basis().double()
    return (V * space.eigenvalues) @ V.T


def truncated(D, rank):
    _, sigma, Vt = torch.linalg.svd(D, full_matrices=False)
    return (Vt[:rank].T * sigma[:rank] ** 2 / len(D)) @ Vt[:rank]


def test_it_is_exact_and_has_every_member(family, monkeypatch):
    monkeypatch.setattr(terms, "GRAM_TERMS", 5)
    model, folders, D = family
    space, dense = (
        sg.Subspace.from_checkpoints(model, folders, 4, form=f) for f in ("auto", "dense")
    )
    assert (space.form, dense.form, space.compression_loss) == ("factored", "dense", None)
    assert_near(covariance(space), truncated(D, 4))
    assert_near(space.basis(), dense.basis())
    assert_near(space.mean_delta, D.mean(dim=0))
    for member in ("spectrum", "weights", "trace", "effective_rank", "captured_energy"):
        assert_near(*(torch.as_tensor(getattr(s, member)) for s in (space, dense)))
    assert space.energy_by_tensor() == pytest.approx(dense.energy_by_tensor(), rel=1e-4)
    assert (space.names, space.base_fingerprint) == (dense.names, dense.base_fingerprint)
    assert sg.diagnose(space).captured == pytest.approx(sg.diagnose(dense).captured, rel=1e-4)
    assert sg.diagnose(folders, model).captured == pytest.approx(sg.diagnose(D).captured, rel=1e-4)
    assert_near(covariance(space.truncate(2)), truncated(D, 2))
    assert space.nbytes < dense.nbytes / 4


def test_auto_takes_the_dense_form_if_that_is_smaller(tmp_path):
    model = nn.ModuleDict({"q": nn.Linear(5, 5, bias=False)})
    folders = [write_adapter(tmp_path / str(t), factors("q", 4, 5, 5)[0]) for t in range(6)]
    assert sg.Subspace.from_checkpoints(model, folders, 2).form == "dense"


@pytest.mark.parametrize("form", ["factored", "dense", "deltas"])
def test_per_tensor_is_each_tensors_own_decomposition(family, form):
    model, folders, D = family
    if form == "deltas":
        space = sg.Subspace.from_deltas(D.float(), model, 4, per_tensor=True)
    else:
        space = sg.Subspace.from_checkpoints(model, folders, 4, per_tensor=True, form=form)
    parts = D.split([324, 1200, 1200, 60], dim=1)
    assert (space.rank, space.per_tensor) == (4 + 4 + 3 + 4, True)
    assert (space.eigenvalues.diff() <= 0).all()
    for rank, own in ((4, space), (2, space.truncate(2))):
        assert_near(covariance(own), torch.block_diag(*(truncated(p, rank) for p in parts)))
    assert space.trace == pytest.approx(float(D.square().sum() / 6))
    g = torch.randn(1, space.size)
    assert_near(
        precondition(space, g[0].double()),
        sg.PerTensorSubspace.from_deltas(D, model, 4)(g.float())[0],
    )


def test_compression_reports_what_it_loses_and_finds_shared_factors(family, tmp_path):
    model, folders, D = family
    space = sg.Subspace.from_checkpoints(model, folders, compress=3)
    kept = float((D @ space.basis().double()).square().sum() / D.square().sum())
    assert 0.1 < space.compression_loss < 0.9
    assert space.captured_energy == pytest.approx(1 - space.compression_loss)
    assert kept == pytest.approx(1 - space.compression_loss, rel=1e-4)

    U, W, shared = torch.randn(30, 4), torch.randn(4, 40), []
    for task in range(6):
        pair = {"q.lora_A.weight": torch.randn(2, 4) @ W, "q.lora_B.weight": U @ torch.randn(4, 2)}
        shared.append(write_adapter(tmp_path / f"shared{task}", pair))
    exact, small = (sg.Subspace.from_checkpoints(model, shared, compress=c) for c in (None, 4))
    assert small.compression_loss < 1e-5
    assert_near(covariance(small), covariance(exact), 1e-4)


@every_kind
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_files(family, kind, dtype, tmp_path):
    model, folders, _ = family
    exact = sg.Subspace.from_checkpoints(model, folders, 3, **kind)
    space, (saved, streamed) = exact.to(dtype), (tmp_path / name for name in ("saved", "streamed"))
    assert_near(space.basis(), exact.basis(), 0.02)
    space.save(saved)
    memory = "450KB" if "form" not in kind or kind["form"] == "factored" else None
    job = sg.Extraction(model, folders, 3, out=streamed, dtype=dtype, memory=memory, **kind)
    job.save()
    assert streamed.stat().st_size <= job.disk_bytes
    for path in (saved, streamed):
        loaded = sg.Subspace.load(path)
        assert torch.equal(loaded.basis(), space.basis())
        assert torch.equal(loaded.mean_delta, space.mean_delta)
        assert loaded.identity == sg.Subspace.open(path).identity == space.identity
        assert (repr(loaded), loaded.compression_loss) == (repr(space), space.compression_loss)


@every_kind
def test_the_means_coefficients(family, kind):
    space = sg.Subspace.from_checkpoints(*family[:2], 3, **kind)
    assert_near(space.operator.mean_coefficients(space.spectrum), space.mean_delta @ space.basis())


@every_kind
def test_damage_to_any_tensor_is_refused(family, kind, tmp_path):
    sg.Subspace.from_checkpoints(*family[:2], 3, **kind).save(path := tmp_path / "space")
    tensors, metadata = {k: t.clone() for k, t in load_file(path).items()}, metadata_of(path)
    unchecked = {key: text for key, text in metadata.items() if key != "checksum"}
    for name, tensor in tensors.items():
        for changed, header in ((tensor + 1, metadata), (tensor[..., :0], unchecked)):
            save_file(tensors | {name: changed.contiguous()}, path, header)
            with pytest.raises(sg.InputError, match="damaged"):
                sg.Subspace.load(path)


@pytest.mark.parametrize("per_tensor", [False, True])
def test_an_update_is_exact_even_with_new_targets(family, per_tensor, tmp_path, capsys):
    model, folders, _ = family
    base, path = as_safetensors(model.state_dict(), tmp_path / "base"), tmp_path / "space"
    extract = ["extract", "--json", "--base", str(base), "-o", str(path)]
    assert (
        main([*extract, str(folders[0]), "--form", "factored", *["--per-tensor"] * per_tensor]) == 0
    )
    update = ["--update", str(path), "--rank", "4", *["--method", "sketch"] * (not per_tensor)]
    assert main([*extract, *map(str, folders[1:]), *update]) == 0
    capsys.readouterr()
    whole = sg.Subspace.from_checkpoints(model, folders, 4, per_tensor=per_tensor)
    assert_near(covariance(sg.Subspace.load(path).for_model(model)), covariance(whole))
    assert main(["inspect", "--json", str(path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["form"], report["task_count"]) == ("factored", 6)
    energies = {tensor["name"]: tensor["energy"] for tensor in report["tensors"]}
    assert energies == pytest.approx(whole.energy_by_tensor())


def test_the_file_is_the_size_of_the_adapters_in_their_own_type(tmp_path):
    pairs = [{n: t.bfloat16() for n, t in factors("q", 16, 900, 900)[0].items()} for _ in range(6)]
    model = nn.ModuleDict({"q": nn.Linear(900, 900, bias=False)})
    folders = [write_adapter(tmp_path / str(t), pair) for t, pair in enumerate(pairs)]
    (space := sg.Subspace.from_checkpoints(model, folders)).save(path := tmp_path / "space")
    adapters = sum((folder / "adapter_model.safetensors").stat().st_size for folder in folders)
    assert space.dtype == torch.bfloat16
    assert path.stat().st_size < 1.02 * adapters


def test_a_dense_basis_that_cannot_fit_is_refused(family, monkeypatch):
    space = sg.Subspace.from_checkpoints(*family[:2])
    monkeypatch.setattr("os.sysconf", lambda name: 200)
    with pytest.raises(sg.InputError, match=r"dense basis \[2784, 6\] would take 66.9KB"):
        space.basis()


def gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        if param.requires_grad:
            param.grad = torch.randn(param.shape, generator=generator).to(param)


@every_kind
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in OPTIMIZERS),
        *(("SubGD", b) for b in ("reference", *GPU_BACKENDS)),
    ],
)
def test_the_optimizers_step_as_in_the_dense_basis(family, kind, name, backend, tmp_path):
    model, folders, _ = family
    (space := sg.Subspace.from_checkpoints(model, folders, 3, **kind)).save(tmp_path / "space")
    dense = sg.Subspace(space.contents, space.operator.tiled())
    results = []
    for own_space in (dense, sg.Subspace.open(tmp_path / "space")):
        own = copy.deepcopy(model).to(device_for(backend), memory_format=torch.channels_last)
        optimizer = OPTIMIZERS[name](own.named_parameters(), own_space, backend=backend)
        for seed in range(2):
            gradients(own, seed)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(flat(own).cpu() - flat(model))
    assert_near(results[1], results[0], 2e-4)


@every_kind
@pytest.mark.filterwarnings("ignore:The model's weights are not those")
def test_small_steps_add_up_in_bfloat16_and_the_function_is_the_same_map(family, kind):
    model, folders, _ = family
    space = sg.Subspace.from_checkpoints(model, folders, 3, **kind)
    g = torch.randn(2, space.size)
    assert_near(sg.precondition_fn(space, model)(g)[1], precondition(space, g[1].double()))
    gradients(model.bfloat16(), 0)
    before, step = flat(model), precondition(space, flat_grad(model))
    optimizer = sg.SubGD(model.parameters(), space, lr=(lr := 1e-3 / float(step.abs().max())))
    for _ in range(100):
        optimizer.step()
    assert_near(flat(model) - before, -100 * lr * step, 0.02)


def test_what_is_refused(family, tmp_path):
    model, folders, D = family
    with pytest.raises(sg.InputError, match="made of LoRA's factors"):
        sg.Subspace.from_deltas(D, model, form="factored")
    with pytest.raises(sg.InputError, match="always exact"):
        sg.Subspace.from_checkpoints(model, folders, 2, per_tensor=True, method="sketch")
    with pytest.raises(sg.InputError, match="too small"):
        sg.Subspace.from_checkpoints(model, folders, form="factored", memory="10KB")
    sg.Subspace.from_checkpoints(model, folders, compress=2).save(tmp_path / "space")
    with pytest.raises(sg.InputError, match=r"cannot be added .* compressed"):
        sg.Extraction(model, folders, update=tmp_path / "space")
    broken = factors("v", 2, 30, 40)[0]
    broken["v.lora_B.weight"][3, 1] = torch.nan
    with pytest.raises(sg.InputError, match=r"broken.* not finite .* 'v.weight'"):
        sg.Subspace.from_checkpoints(model, [*folders, write_adapter(tmp_path / "broken", broken)])


def test_a_saved_copy_of_the_bases_weight_leaves_the_factors(tmp_path):
    model = network()
    copy_of_base = {"q.base_layer.weight": model.q.weight.detach()}
    folders = [write_adapter(tmp_path / n, factors("q", 1, 30, 40)[0] | copy_of_base) for n in "ab"]
    assert sg.Subspace.from_checkpoints(model, folders).nbytes < model.q.weight.nbytes / 4


def test_a_sketch_does_not_round_its_basis_to_the_type_of_the_adapters(tmp_path):
    model = nn.ModuleDict({"q": nn.Linear(40, 30, bias=False)})
    for task in range(3):
        pair = {name: factor.bfloat16() for name, factor in factors("q", 2, 30, 40)[0].items()}
        write_adapter(tmp_path / f"a{task}", pair, r=2, lora_alpha=2)
    space = sg.Subspace.from_checkpoints(model, tmp_path)
    assert (space.form, space.dtype) == ("factored", torch.bfloat16)
    continued = sg.Sketch.from_subspace(space, model).subspace()
    assert continued.dtype == torch.float32
    assert_near(covariance(continued), covariance(space))
    assert sg.Sketch.from_subspace(space.to("int8"), model).subspace().dtype == torch.int8
