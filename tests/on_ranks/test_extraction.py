"""Ranks divide the parameters, and get what one process does."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import subgd_fast as sg
from subgd_fast.subspace import file_format

from ..checkpoints.test_lora import factors, write_adapter
from ..helpers import assert_near
from ..subspace.test_factored import KINDS, network
from .ranks import is_last, once, only_the_last_is_at_fault

SHAPES = {"a": (7, 31), "b": (), "empty": (0, 2), "c": (101, 2), "d": (13,), "last": (0,)}


def checkpoints(folder, shapes=SHAPES, tasks=11, spoiled=None):
    base = {name: torch.randn(shape) for name, shape in shapes.items()}
    tuned = [
        {name: value + 0.7**task * torch.randn_like(value) for name, value in base.items()}
        for task in range(tasks)
    ]
    if spoiled:
        tuned[4][spoiled][-1] = torch.nan
    files = [folder / f"{index:02}.safetensors" for index in range(tasks + 1)]
    once(lambda: list(map(save_file, [base, *tuned], files)))
    return files[0], files[1:]


def assert_same(space, expected, share=1e-5):
    assert (space.base_fingerprint, space.names) == (expected.base_fingerprint, expected.names)
    assert (space.method, space.task_count) == (expected.method, expected.task_count)
    assert space.effective_rank == pytest.approx(expected.effective_rank)
    assert_near(torch.tensor(space.contents.growth), torch.tensor(expected.contents.growth))
    assert_near(space.spectrum, expected.spectrum)
    assert_near(space.mean_delta, expected.mean_delta)
    assert_near(space.basis(), expected.basis(), share)


@pytest.mark.parametrize(
    "shapes", [SHAPES, {"a": (70,)}, {"a": (5,)}], ids=["uneven", "two tiles", "tall"]
)
@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_in_memory_and_in_a_file(method, shapes, shared):
    arguments, options = (*checkpoints(shared, shapes), 3), {"method": method, "oversampling": 1}
    space = sg.Subspace.from_checkpoints(*arguments, distributed=True, **options)
    assert_same(space, sg.Subspace.from_checkpoints(*arguments, **options))
    sg.Extraction(*arguments, out=shared / "out", distributed=True, **options).save()
    assert sg.Subspace.load(shared / "out").identity == space.identity


def test_adding_to_an_int8_subspace(shared):
    base, files = checkpoints(shared)
    sg.Extraction(base, files[:6], 4, out=shared / "out", dtype="int8", distributed=True).save()
    one_step = 1.01 / 127  # a value may lie between two that int8 has
    expected = sg.Subspace.from_checkpoints(base, files[:6], 4, dtype="int8")
    assert_same(sg.Subspace.load(shared / "out"), expected, one_step)
    expected = sg.Subspace.from_checkpoints(base, files[6:], update=shared / "out")
    space = sg.Subspace.from_checkpoints(base, files[6:], update=shared / "out", distributed=True)
    assert_same(space, expected, one_step)


def test_a_rank_reads_and_holds_only_its_share(shared, monkeypatch):
    from subgd_fast.storage.safetensors_file import File

    arguments, read, read_into = (*checkpoints(shared, {"a": (60_000,)}), 3), [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *a: read.append(a[2].nbytes) or read_into(*a))
    whole, share = (
        sg.Extraction(*arguments, out=shared / "out", distributed=divided)
        for divided in (False, True)
    )
    share.save()
    part = 1.01 / dist.get_world_size()
    assert sum(read) < part * 2 * whole.source.bytes_per_pass + 240_000  # and the base's digest
    assert share.plan.memory_bytes < (part + 0.01) * whole.plan.memory_bytes


def test_a_bad_checkpoint_stops_every_rank(shared):
    base, files = checkpoints(shared, spoiled="d")
    with only_the_last_is_at_fault("05.safetensors has values that are not finite .* 'd'"):
        sg.Extraction(base, files, 3, out=shared / "out", distributed=True).save()
    with only_the_last_is_at_fault("nowhere"):
        sg.Extraction(base, [*files, *[shared / "nowhere"] * is_last()], 3, distributed=True)
    with pytest.raises(sg.InputError, match="and rank 0 differ in the checkpoints"):
        sg.Extraction(base, files[is_last() :], 3, distributed=True)
    with pytest.raises(sg.InputError, match="and rank 0 differ in the base"):
        sg.Extraction(files[is_last()], files[2:], 3, distributed=True)
    assert sorted(shared.iterdir()) == [base, *files]


def test_a_failed_write_leaves_the_old_file(shared, monkeypatch):
    def refuse(*_):
        raise sg.InputError("The disk is full.")

    arguments, out = checkpoints(shared), shared / "out"
    once(lambda: out.write_text("old"))
    if is_last():
        monkeypatch.setattr(file_format.Writer, "write", refuse)
    with only_the_last_is_at_fault("disk is full"):
        sg.Extraction(*arguments, 3, out=out, distributed=True).save()
    assert (out.read_text(), list(shared.glob(".*"))) == ("old", [])


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_factored_and_per_tensor(kind, shared):
    model, folders = network(), [shared / f"adapter{task}" for task in range(4)]
    drawn = [factors("q", 2, 30, 40)[0] | factors("v", 2, 30, 40)[0] for _ in folders]
    once(lambda: list(map(write_adapter, folders, drawn)))
    space = sg.Subspace.from_checkpoints(model, folders, 3, distributed=True, **kind)
    assert_same(space, sg.Subspace.from_checkpoints(model, folders, 3, **kind))
    sg.Extraction(model, folders, 3, out=shared / "out", distributed=True, **kind).save()
    assert sg.Subspace.load(shared / "out").identity == space.identity
