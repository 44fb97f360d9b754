import json
import os
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import subgd_fast as sg
from subgd_fast.backends import basis
from subgd_fast.backends.basis import STORAGE_TYPES

from ..helpers import mlp, random_space


@pytest.fixture
def path(tmp_path):
    random_space(mlp()).to("int8").save(tmp_path / "space.safetensors")
    return tmp_path / "space.safetensors"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("storage", STORAGE_TYPES)
@pytest.mark.parametrize("width", [8, 400])
def test_a_file_holds_everything(tmp_path, storage, width):
    space = random_space(mlp(width), weighting="singular", scaling="max").to(storage)
    space.save(tmp_path / "space")
    loaded = sg.Subspace.load(str(tmp_path / "space"))
    (tmp_path / "space").write_bytes(b"")
    assert torch.equal(loaded.basis(), space.basis())
    for name in ("spectrum", "eigenvalues", "weights", "mean_delta"):
        assert torch.equal(getattr(loaded, name), getattr(space, name))
    for name in ("names", "shapes", "trace", "task_count", "base_fingerprint", "dtype", "identity"):
        assert getattr(loaded, name) == getattr(space, name)


@pytest.mark.parametrize("storage", STORAGE_TYPES)
def test_the_basis_can_be_read_as_the_format_is_documented(tmp_path, storage):
    space = random_space(mlp()).to(storage)
    space.save(tmp_path / "space")
    tensors = load_file(tmp_path / "space")
    fields = json.loads(metadata_of(tmp_path / "space")["subspace"])
    V = tensors["basis"].float() * fields["basis_unit"]
    if storage == "int8":
        V *= tensors["basis_scales"][torch.arange(len(V)) // fields["scale_rows"]]
    assert torch.equal(V, space.basis())


def test_a_file_cut_off_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in [0, 4, 8, *range(9, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(sg.InputError, match="cut off"):
            sg.Subspace.load(path)


def test_files_that_are_something_else(path):
    tensors, metadata = {k: t.clone() for k, t in load_file(path).items()}, metadata_of(path)
    save_file(tensors, path, {**metadata, "format_version": "3"})
    with pytest.raises(sg.InputError, match=r"version 3, newer .* Upgrade"):
        sg.Subspace.load(path)
    save_file(tensors, path)
    with pytest.raises(sg.InputError, match="holds no subspace"):
        sg.Subspace.load(path)
    torch.save(tensors, path)
    with pytest.raises(sg.InputError, match="not a subspace file"):
        sg.Subspace.load(path)
    with pytest.raises(sg.InputError, match="There is no file"):
        sg.Subspace.load(path.parent)


def test_every_damaged_part_is_noticed(path):
    tensors, metadata = {k: t.clone() for k, t in load_file(path).items()}, metadata_of(path)
    del metadata["checksum"]  # which would catch everything before the other checks could
    fields = json.loads(metadata["subspace"])
    required = fields.keys() - {"method", "method_reason", "error_bound"}
    wrong = (None, -1, "x", [[1]])
    cases = [(tensors, {**fields, key: value}) for key in required for value in wrong]
    cases += [(tensors, {**fields, key: -1}) for key in fields]
    for key, tensor in tensors.items():
        cases.append(({k: t for k, t in tensors.items() if k != key}, fields))
        cases.append(({**tensors, key: tensor[:1]}, fields))
        cases.append(({**tensors, key: tensor * torch.nan}, fields))
    for some_tensors, some_fields in cases:
        save_file(some_tensors, path, {**metadata, "subspace": json.dumps(some_fields)})
        with pytest.raises(sg.InputError, match="damaged"):
            sg.Subspace.load(path)


def test_a_changed_value_or_field_fails_the_checksum(path):
    tensors, metadata = {k: t.clone() for k, t in load_file(path).items()}, metadata_of(path)
    cases = [(tensors, {**metadata, "subspace": metadata["subspace"].replace('"sum"', '"max"')})]
    for key, tensor in tensors.items():
        changed = tensor.clone()
        changed.view(-1).view(torch.uint8)[0] ^= 1
        cases.append(({**tensors, key: changed}, metadata))
    for some_tensors, some_metadata in cases:
        save_file(some_tensors, path, some_metadata)
        with pytest.raises(sg.InputError, match="checksum does not match"):
            sg.Subspace.load(path)


@pytest.mark.parametrize("storage", STORAGE_TYPES)
def test_the_checksum_is_as_documented_whatever_the_blocks(path, storage, monkeypatch):
    monkeypatch.setattr(basis, "_BLOCK_VALUES", 1)  # so that scales start within a word
    random_space(mlp(), rank=3).to(storage).save(path)
    metadata = metadata_of(path)
    total = zlib.crc32(f"1\n{metadata['subspace']}\n".encode())
    for tensor in load_file(path).values():
        data = tensor.view(torch.uint8).numpy().tobytes()
        total += sum(int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    assert metadata["checksum"] == f"sum64:{total % 2**64:016x}"
    monkeypatch.undo()
    sg.Subspace.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    before = path.read_bytes()

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        random_space(mlp()).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(path):
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    random_space(mlp(), rank=2).save(link)
    assert link.is_symlink()
    assert (sg.Subspace.load(path).rank, path.stat().st_mode & 0o777) == (2, 0o640)
    with pytest.raises(sg.InputError, match="folder does not exist"):
        random_space(mlp()).save(path.parent / "missing" / "space")


def test_an_opened_file_is_found_from_another_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    stored = sg.Subspace.open(path.name)
    monkeypatch.chdir(path.parent.parent)
    assert stored.identity == sg.Subspace.load(path).identity
    with pytest.raises(sg.InputError, match=r"Read this one with Subspace\.load"):
        sg.diagnose(stored)
