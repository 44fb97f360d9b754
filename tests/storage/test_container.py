"""The container gives back what was written, and refuses every other file with an InputError."""

import json
import os
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import subgd_fast as sg
from subgd_fast.storage import safetensors_file
from subgd_fast.storage.container import Format, StoredFile, StreamedFile, write

FORMAT = Format("fleet", 2, "TaskModels.save")
FIELDS = {"names": ["cell 7", "Ærø"], "rate": 0.1, "prior": None}
TENSORS = {"a": torch.arange(6.0).view(3, 2), "steps": torch.tensor(4), "none": torch.ones(0, 2)}


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "file", FORMAT, FIELDS, TENSORS)
    return tmp_path / "file"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite(path, **changes):
    """With the safetensors library. None removes a key of the metadata."""
    metadata = {k: v for k, v in (metadata_of(path) | changes).items() if v is not None}
    save_file(TENSORS, path, metadata)


def test_a_file_holds_everything_and_is_not_needed_after_opening(path):
    file = StoredFile(path, Format("fleet", 3, "TaskModels.save"))
    path.write_bytes(b"")
    assert (file.path, file.version, file.fields) == (path, 2, FIELDS)
    torch.testing.assert_close({n: file.unchecked(n) for n in file.names}, TENSORS, rtol=0, atol=0)


def test_it_can_be_read_and_checked_as_documented(path):
    metadata, tensors = metadata_of(path), load_file(path)
    assert (metadata["format"], metadata["format_version"]) == ("subgd_fast.fleet", "2")
    assert json.loads(metadata["fleet"]) == FIELDS
    content = f"2\n{metadata['fleet']}\n".encode()
    for label in ("a F32 3 2", "none F32 0 2", "steps I64"):
        content += f"{label}\n".encode() + tensors[label.split()[0]].numpy().tobytes()
    assert metadata["checksum"] == f"crc32:{zlib.crc32(content):08x}"


@pytest.mark.parametrize("dtype", safetensors_file.DTYPE_CODES, ids=str)
def test_every_dtype(path, dtype):
    values = torch.tensor([1, 2, 4]).to(dtype)
    write(path, FORMAT, {}, {"x": values, "odd": torch.ones(1, dtype=torch.uint8)})
    found = StoredFile(path, FORMAT).tensor("x", 3, dtype=dtype)
    assert torch.equal(found.view(torch.uint8), values.view(torch.uint8))


def test_views_and_tensors_that_share_memory(path):
    x, z = torch.randn(4, 6, requires_grad=True), torch.randn(3, dtype=torch.complex64)
    tensors = {"x": x, "again": x, "t": x.T, "one": x[1:2, 3], "wide": x[0].expand(2, 6)}
    tensors |= {"empty": x[:0, 0], "conjugate": z.conj(), "sparse": torch.eye(2).to_sparse()}
    write(path, FORMAT, {}, tensors)
    file = StoredFile(path, FORMAT)
    assert all(torch.equal(file.unchecked(n), t.to_dense()) for n, t in tensors.items())
    assert not file.unchecked("x").is_set_to(file.unchecked("again"))


def test_a_tensor_must_be_what_the_reader_expects(path):
    write(path, FORMAT, {}, {**TENSORS, "nan": torch.tensor([torch.nan])})
    file = StoredFile(path, FORMAT)
    assert file.tensor("a", None, 2).shape == (3, 2)
    assert file.tensor("none", None, 2).shape == file.tensor("none", 0, 2).shape == (0, 2)
    assert file.tensor("steps", dtype=torch.int64) == 4
    assert file.unchecked("nan").isnan()
    for name, *shape in [("a", 3), ("a", 2, 2), ("a", 0, 2), ("steps",), ("nan", 1), ("absent",)]:
        with pytest.raises(sg.InputError, match=f"not a fleet file .invalid {name}"):
            file.tensor(name, *shape)
    with pytest.raises(sg.InputError, match="invalid absent"):
        file.unchecked("absent")


def test_a_reader_s_errors_become_damage(path):
    file = StoredFile(path, FORMAT)
    with pytest.raises(sg.InputError, match=r"damaged.*engine"), file.refusing_damage():
        file.fields["engine"]
    with pytest.raises(sg.InputError, match=r"^As it was\.$"), file.refusing_damage():
        raise sg.InputError("As it was.")


def test_rows_are_read_without_the_rest(path):
    assert torch.equal(StreamedFile(path, FORMAT).rows("a", 1, 3), TENSORS["a"][1:3])


def test_a_file_cut_off_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(sg.InputError, match="is cut off, damaged or not a fleet file"):
            StoredFile(path, FORMAT)


def test_no_flipped_bit_changes_what_is_read(path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            file = StoredFile(path, FORMAT)
        except sg.InputError:
            continue
        assert whole.index(b"checksum") <= place < whole.index(b"checksum") + len("checksum")
        assert file.fields == FIELDS


def test_a_file_opens_without_a_checksum_and_after_another_tool_has_copied_it(path):
    for changes in ({}, {"checksum": None}):
        rewrite(path, **changes)
        assert StoredFile(path, FORMAT).fields == FIELDS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "subgd_fast.subspace"}, "holds no fleet. Give a file that TaskModels.save"),
        ({"format": None}, "holds no fleet"),
        ({"format_version": "3"}, "version 3, newer .* Upgrade subgd_fast"),
        *[({"format_version": text}, "damaged") for text in (None, "0", "two")],
        *[({"fleet": text}, "damaged") for text in (None, "{", "[]", "[" * 100_000)],
    ],
)
def test_wrong_metadata(path, changes, message):
    rewrite(path, checksum=None, **changes)
    with pytest.raises(sg.InputError, match=message):
        StoredFile(path, FORMAT)


def test_paths_that_are_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(sg.InputError, match="There is no file"):
            StoredFile(path, FORMAT)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(sg.InputError, match="cannot store"):
        write(path, FORMAT, {}, {"z": torch.ones(1, dtype=torch.complex128)})
    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(OSError, match="No space"):
        write(path, FORMAT, {}, TENSORS)
    monkeypatch.setattr(safetensors_file, "MAX_HEADER_BYTES", 100)
    with pytest.raises(sg.InputError, match="shorter names"):
        write(path, FORMAT, FIELDS, TENSORS)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
