"""A base by its hub name. The cache is a folder of the test's, and the hub a mock."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, errors
from safetensors.torch import save_file

import subgd_fast as sg
from subgd_fast.checkpoints.finding import find_base
from subgd_fast.checkpoints.opening import open_checkpoint

COMMIT = "a" * 40
SHARDS = {
    "a.weight": "model-00001-of-00002.safetensors",
    "b.weight": "model-00002-of-00002.safetensors",
}


class Hub:
    """Serves the files in `folder` as the model org/tiny."""

    def __init__(self, root):
        self.folder, self.cache, self.fetched, self.error = root / "hub", root / "cache", [], None
        self.folder.mkdir()
        for name in ("config.json", "pytorch_model.bin", "tokenizer.json"):
            (self.folder / name).write_text("{}")

    def model_info(self, name, timeout):
        if self.error:
            raise self.error
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=f.name) for f in self.folder.iterdir()]
        )

    def hf_hub_download(self, name, file, revision=COMMIT):
        """Links the file as the cache does: to the model's blobs, and on to the shared ones."""
        model = self.cache / "models--org--tiny"
        places = [self.cache / "blobs", model / "blobs", model / "snapshots" / revision]
        for folder in (*places, model / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (model / "refs/main").write_text(COMMIT)
        shared, blob, link = (folder / file for folder in places)
        if not link.exists():
            self.fetched.append(file)
            blob.unlink(missing_ok=True)
            blob.symlink_to(shutil.copy(self.folder / file, shared))
            link.symlink_to(blob)
        return str(link)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = Hub(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(mock.cache))
    for function in ("model_info", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, function, getattr(mock, function))
    return mock


def test_only_what_is_needed_is_fetched_and_then_the_cache_serves(hub):
    save_file({"a.weight": torch.zeros(3)}, hub.folder / "model.safetensors")
    torch.save({"a.weight": torch.ones(3)}, "tuned.pt")
    assert sg.Subspace.from_checkpoints("org/tiny", "tuned.pt").names == ["a.weight"]
    assert hub.fetched == ["config.json", "model.safetensors"]
    hub.error = errors.OfflineModeIsEnabled()
    assert find_base("org/tiny").parent.name == COMMIT

    Path("org/tiny").mkdir(parents=True)
    shutil.copy("tuned.pt", "org/tiny")
    assert find_base("org/tiny") == Path("org/tiny/tuned.pt")


def test_shards_and_a_download_that_was_cut_short(hub):
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": SHARDS}))
    for name, shard in SHARDS.items():
        save_file({name: torch.zeros(3)}, hub.folder / shard)
    find_base("org/tiny").with_name(SHARDS["b.weight"]).unlink()
    assert list(open_checkpoint(find_base("org/tiny")).entries) == list(SHARDS)
    assert hub.fetched[2:] == [*SHARDS.values(), SHARDS["b.weight"]]


@pytest.mark.parametrize("name", ["runs/base", "base.pt", "other/base.safetensors"])
def test_a_mistyped_path_never_goes_to_the_network(hub, name):
    Path("runs").mkdir()
    hub.error = AssertionError("the hub was asked")
    with pytest.raises(sg.InputError, match=f"path {name}.*Hub, it is not in the cache"):
        find_base(name)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.RepositoryNotFoundError, "unknown or private"),
        (errors.GatedRepoError, "gated.*hf auth login"),
        (errors.OfflineModeIsEnabled, "unset HF_HUB_OFFLINE"),
        (TimeoutError, "TimeoutError.*connection"),
    ],
)
def test_errors_of_the_hub(hub, kind, message):
    hub.error = kind.__new__(kind)  # without the HTTP response that some ask for
    with pytest.raises(sg.InputError, match=f"path org/tiny.*{message}"):
        find_base("org/tiny")


def test_other_refusals(hub, monkeypatch):
    (hub.folder / "pytorch_model.bin").unlink()
    with pytest.raises(sg.InputError, match="it has none of"):
        find_base("org/tiny")
    (hub.folder / "adapter_config.json").touch()
    with pytest.raises(sg.InputError, match="it is an adapter"):
        find_base("org/tiny")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(sg.InputError, match=r"pip install .subgd_fast\[large\]"):
        find_base("org/tiny")
    for local in (Path("org/tiny"), "./org/tiny", "a/b/c"):
        with pytest.raises(sg.InputError, match=r"no checkpoint \S+ Check the path"):
            find_base(local)
