"""Subspace.from_checkpoints on every format, and on what can be wrong with each."""

import json
import os
from argparse import Namespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import subgd_fast as sg
from subgd_fast.checkpoints import entries
from subgd_fast.checkpoints.opening import open_checkpoint
from subgd_fast.storage import safetensors_file

from ..checkpoint_files import (
    FORMATS,
    NAMES,
    as_safetensors,
    as_shards,
    as_torch,
    assert_decomposes,
    family,
    network,
    renamed,
)
from ..helpers import assert_near, flat, least_memory


def extract(folder, base, states, save=as_safetensors, **options):
    files = [save(state, folder / f"task-{index}") for index, state in enumerate(states)]
    return sg.Subspace.from_checkpoints(save(base, folder / "base"), files, **options)


@pytest.mark.parametrize("tight", [False, True], ids=["one block", "narrowest blocks"])
@pytest.mark.parametrize("form", FORMATS)
def test_each_format(tmp_path, form, tight):
    model = network()
    base, states = family(model)
    base_file, *files = (FORMATS[form](s, tmp_path / str(i)) for i, s in enumerate([base, *states]))

    def run(memory):
        return sg.Subspace.from_checkpoints(base_file, files, memory=memory)

    space = run(least_memory(run) if tight else "1GB")
    assert_decomposes(space, base, states, NAMES)
    # No warning, so the fingerprint is the live model's; and any order of names serves.
    mean = torch.cat([(sum(s[n] for s in states) / 4 - base[n]).flatten() for n in NAMES])
    assert_near(space.for_model(model).mean_delta, mean)
    assert sg.SubGD(model.parameters(), space).subspace is space


@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
@pytest.mark.parametrize(
    "dtypes",
    [
        [torch.bfloat16] * 4,
        [torch.float16] * 4,
        [torch.float32, torch.bfloat16, torch.float16, torch.float64],
    ],
)
def test_mixed_formats_and_dtypes(tmp_path, backend, method, dtypes):
    base, states = family(network())
    states = [
        {n: t.to(d) if t.ndim else t for n, t in s.items()}
        for s, d in zip(states, dtypes, strict=True)
    ]
    files = [
        save(s, tmp_path / str(i))
        for i, (s, save) in enumerate(zip(states, list(FORMATS.values())[1:], strict=False))
    ]
    space = sg.Subspace.from_checkpoints(
        as_safetensors(base, tmp_path / "base"), files, 4, method=method, backend=backend
    )
    assert_decomposes(space, base, states, NAMES)


def test_float64_differences_smaller_than_float32_resolves(tmp_path):
    base = {"w": torch.ones(5, dtype=torch.float64)}
    states = [{"w": base["w"] + 1e-10 * torch.randn(5).double()} for _ in range(2)]
    assert_decomposes(extract(tmp_path, base, states), base, states, ["w"])


def test_lightning_files_against_a_plain_base_or_a_live_model(tmp_path):
    model = network()
    base, states = family(model)
    for index, state in enumerate(states):
        saved = {
            "state_dict": renamed(state, "model.{}".format),
            "hyper_parameters": Namespace(data=tmp_path),
        }
        torch.save(saved, tmp_path / f"epoch={index}.ckpt")
    space = sg.Subspace.from_checkpoints(as_torch(base, tmp_path / "base"), tmp_path / "*.ckpt")
    assert_decomposes(space, base, states, NAMES)
    model[0].requires_grad_(False)
    assert_decomposes(
        sg.Subspace.from_checkpoints(model, tmp_path / "*.ckpt"), base, states, NAMES[2:]
    )


def test_folders_and_wildcards_pass_over_the_base_and_the_trainers_files(tmp_path):
    base, states = family(network())
    base_file = as_safetensors(base, tmp_path / "base")
    as_shards(states[0], tmp_path / "runs" / "a")
    for index, state in enumerate(states[1:]):
        as_torch(state, tmp_path / f"site-{index}")
    (tmp_path / "notes.txt").write_text("x")
    torch.save({}, tmp_path / "rng_state_0.pth")
    for where in (tmp_path, str(tmp_path / "*"), [tmp_path / "runs", tmp_path / "site-?.pt"]):
        assert_decomposes(sg.Subspace.from_checkpoints(base_file, where), base, states, NAMES)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "1"}, ["1.weight", "1.bias"]),
        ({"include": ["0.*", "11.bias"], "exclude": "*.weight"}, ["0.bias", "11.bias"]),
        (
            {"include": "1", "buffers": True},
            ["1.weight", "1.bias", "1.running_mean", "1.running_var"],
        ),
    ],
)
def test_choosing_tensors(tmp_path, options, names):
    base, states = family(network())
    assert_decomposes(extract(tmp_path, base, states, **options), base, states, names)


@pytest.mark.parametrize("save", [as_safetensors, as_torch])
@pytest.mark.parametrize("with_head", ["11111", "10100", "01001", "10000"])
def test_a_tied_head_counts_once_whoever_stores_it(tmp_path, save, with_head):
    model = nn.ModuleDict({"wte": nn.Embedding(7, 3), "lm_head": nn.Linear(3, 7, bias=False)})
    model.lm_head.weight = model.wte.weight
    base, states = family(model)
    for state, stored in zip([base, *states], with_head, strict=True):
        state["lm_head.weight"] = state["wte.weight"]
        if stored == "0":
            del state["lm_head.weight"]
    space = extract(tmp_path, base, states, save)
    assert_decomposes(space, base, states, ["wte.weight"])
    space.save(tmp_path / "space")
    sg.SubGD([("lm_head.weight", model.wte.weight)], sg.Subspace.load(tmp_path / "space"))


def test_layers_that_merely_start_equal_are_not_tied(tmp_path):
    start, frozen = torch.randn(3, 3), torch.randn(3, 3)
    base = {"a": start, "b": start, "c": frozen, "d": frozen}
    states = [{**base, "a": torch.randn(3, 3), "b": torch.randn(3, 3)} for _ in range(2)]
    assert_decomposes(extract(tmp_path, base, states), base, states, "abcd")


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        (r"lacks '2\.bias'.*--exclude", lambda s: s.pop("2.bias")),
        (r"'2\.bias' in shape \[10\].*--exclude", lambda s: s.update({"2.bias": torch.ones(10)})),
        (r"holds '2\.extra', which the base", lambda s: s.update({"2.extra": torch.ones(9)})),
        (
            r"stores '2\.weight' as torch.int8",
            lambda s: s.update({"2.weight": s["2.weight"].char()}),
        ),
        (r"not finite.*'2\.bias'.*--exclude", lambda s: s["2.bias"][3:4].fill_(torch.nan)),
        (r"not finite.*'2\.weight'", lambda s: s["2.weight"][8, 8:].fill_(torch.inf)),
    ],
)
@pytest.mark.parametrize("method", ["exact", "randomized", "sketch"])
def test_a_bad_tensor_is_named_and_can_be_excluded(tmp_path, method, message, spoil):
    base, states = family(network())
    spoil(states[2])
    with pytest.raises(sg.InputError, match=rf"task-2\.safetensors .*{message}"):
        extract(tmp_path, base, states, rank=4, method=method)
    space = extract(tmp_path, base, states, rank=4, method=method, exclude="2")
    assert_decomposes(space, base, states, [name for name in NAMES if not name.startswith("2.")])


def test_headers_are_checked_before_any_long_read(tmp_path, monkeypatch):
    base = {"w": torch.randn(100_000)}
    states = [{"w": torch.randn(size)} for size in (100_000, 100_000, 100_001)]
    monkeypatch.setattr(
        safetensors_file.File, "read_into", lambda *_: pytest.fail("it read values")
    )
    with pytest.raises(sg.InputError, match="task-2"):
        extract(tmp_path, base, states)


def test_each_header_is_read_once(tmp_path, monkeypatch):
    paths, load = [], safetensors_file._load_json
    monkeypatch.setattr(safetensors_file, "_load_json", lambda p: paths.append(p) or load(p))
    extract(tmp_path, *family(nn.Linear(2, 2)))
    assert sorted(paths) == sorted(tmp_path.iterdir())


def test_names_that_changed_in_saving_get_the_remedy(tmp_path):
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "lm_head": nn.Linear(2, 3)})
    base, states = family(model)
    base, *states = (renamed(s, lambda n: n.replace("lm_head", "out")) for s in (base, *states))
    space = extract(tmp_path, base, states)
    for call in (
        lambda: sg.SubGD(model.named_parameters(), space),
        lambda: sg.Subspace.from_checkpoints(model, tmp_path / "task-*"),
    ):
        with pytest.raises(sg.InputError, match=r"'out\.bias'.*save_original_format=False"):
            call()


def test_other_refusals(tmp_path):
    base, states = family(network())
    for message, options in [
        ("above the number of tasks, 4", {"rank": 5}),
        ("'head' matches no tensor", {"include": "head"}),
        ("No tensor is left", {"exclude": "*"}),
        ("Give a rank", {"method": "sketch"}),
    ]:
        with pytest.raises(sg.InputError, match=message):
            extract(tmp_path, base, states, **options)
    with pytest.warns(sg.SubGDWarning, match="writes no file. Call save"):
        assert extract(tmp_path, base, states, out=tmp_path / "space").task_count == 4
    with pytest.raises(sg.InputError, match="no checkpoint"):
        sg.Subspace.from_checkpoints(tmp_path / "base.safetensors", [tmp_path / "gone"])
    with pytest.raises(sg.InputError, match="by a path, not by a NoneType"):
        sg.Subspace.from_checkpoints(tmp_path / "base.safetensors", None)
    with pytest.raises(sg.InputError, match="several checkpoints"):
        sg.Subspace.from_checkpoints(tmp_path, [tmp_path])
    with pytest.raises(sg.InputError, match=r"both '0\.bias' and 'module\.0\.bias'"):
        extract(tmp_path, base, [{**states[0], "module.0.bias": base["0.bias"]}])
    with pytest.raises(sg.InputError, match=r"base\.safetensors has values that are not finite"):
        extract(tmp_path, {**base, "0.bias": base["0.bias"] * torch.nan}, states)


def test_a_cut_off_file_is_named(tmp_path):
    state = {"a": torch.ones(100), "b": torch.ones(100)}
    for file, message in [
        (as_safetensors(state, tmp_path / "x"), "ends within 'b'"),
        (as_torch(state, tmp_path / "x"), ""),
    ]:
        os.truncate(file, file.stat().st_size - 50)
        with pytest.raises(sg.InputError, match=f"{file.name} is cut off.*{message}"):
            open_checkpoint(file)


def test_a_file_that_changes_between_passes_is_noticed(tmp_path):
    base, states = family(network())
    files = [as_safetensors(state, tmp_path / str(i)) for i, state in enumerate([base, *states])]
    extraction = sg.Extraction(files[0], files[1:])
    as_safetensors({"other": torch.ones(10**4)}, files[2])
    with pytest.raises(sg.InputError, match="changed while it was being read"):
        extraction.in_memory()


def test_dicts_that_hold_each_other(tmp_path):
    outer = {"model": {}}
    outer["model"]["model"] = outer
    with pytest.raises(sg.InputError, match="holds no state dict"):
        open_checkpoint(as_torch(outer, tmp_path / "x"))


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for extra in (Payload(), nn.Linear(1, 1)):
        with pytest.raises(sg.InputError, match="could run any code"):
            open_checkpoint(
                as_torch({"state_dict": {"w": torch.ones(1)}, "extra": extra}, tmp_path / "x")
            )
    assert not (tmp_path / "ran").exists()


def test_a_shard_index_cannot_point_outside_its_folder(tmp_path):
    outside = as_safetensors({"w": torch.ones(1)}, tmp_path / "outside")
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    index = snapshot / "model.safetensors.index.json"
    (snapshot / "link").symlink_to(outside)

    def point_to(shard):
        index.write_text(json.dumps({"weight_map": {"w": shard}}))
        return open_checkpoint(index)

    for shard in (str(outside), "../../outside.safetensors", "link", "nul\0"):
        with pytest.raises(sg.InputError, match="outside its folder"):
            point_to(shard)
    with pytest.raises(sg.InputError, match="'gone', which is missing"):
        point_to("gone")
    (tmp_path / "blobs").mkdir()
    (snapshot / "cached").symlink_to(outside.rename(tmp_path / "blobs" / "hash"))
    assert list(point_to("cached").entries) == ["w"]


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_TENSORS"])
@pytest.mark.parametrize("save", [as_safetensors, as_torch])
def test_the_limits(tmp_path, monkeypatch, save, limit):
    monkeypatch.setattr(entries, limit, 10)
    with pytest.raises(sg.InputError, match="beyond the limits"):
        open_checkpoint(save(network().state_dict(), tmp_path / "x"))


fuzzing = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.just("x.safetensors"),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["weight_map", "w", ""]), inner)
    ),
)


def opens_or_is_refused(path):
    try:
        checkpoint = open_checkpoint(path)
    except sg.InputError:
        return
    for entry in checkpoint.entries.values():
        if entry.dtype in entries.FLOAT_TYPES and entry.size:
            assert len(entry.read(0, 50)) == min(50, entry.size)


@fuzzing
@pytest.mark.parametrize("form", ["safetensors", "torch", "strided"])
@given(
    st.lists(
        st.tuples(st.floats(0, 0.999), st.integers(0, 255) | st.sampled_from(b'019,"[]{}-')),
        max_size=4,
    )
)
def test_fuzzed_files(tmp_path, form, changes):
    path = FORMATS[form]({"w": torch.ones(3, 2), "b": torch.ones(2).half()}, tmp_path / "x")
    data = bytearray(path.read_bytes())
    for place, byte in changes:
        data[int(place * len(data))] = byte
    path.write_bytes(data)
    opens_or_is_refused(path)


@fuzzing
@given(any_json)
def test_fuzzed_indexes(tmp_path, document):
    as_safetensors({"w": torch.ones(1)}, tmp_path / "x")
    (tmp_path / "index.json").write_text(json.dumps(document))
    opens_or_is_refused(tmp_path / "index.json")


def test_adapting_with_an_extracted_subspace(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    base, states = family(model)
    D = torch.stack([torch.cat([t.flatten() for t in s.values()]) for s in states]) - flat(model)
    tasks, loss_fn = [(torch.randn(5, 3), torch.randn(5, 1))] * 2, nn.functional.mse_loss
    spaces = extract(tmp_path, base, states), sg.Subspace.from_deltas(D, model)
    assert spaces[0].names != spaces[1].names
    assert_near(*(sg.adapt(model, space, tasks, loss_fn, 0.5, 5).deltas for space in spaces))


def test_prefixes_on_the_base_and_on_the_live_model(tmp_path):
    model = network()
    base, states = family(model)
    sg.SubGD(nn.ModuleDict({"body": model}).named_parameters(), extract(tmp_path, base, states))
    wrapped, *expected = (renamed(state, "model.{}".format) for state in (base, *states))
    assert_decomposes(
        extract(tmp_path, wrapped, states), wrapped, expected, [f"model.{n}" for n in NAMES]
    )


def test_an_attention_mask_is_a_buffer_and_a_bias_is_not(tmp_path):
    base = {"h.attn.bias": torch.ones(1, 1, 4, 4), "attn.bias": torch.ones(4)}
    assert extract(tmp_path, base, [{n: 2 * t for n, t in base.items()}]).names == ["attn.bias"]


def test_a_base_that_was_cast_for_tuning_gets_a_warning(tmp_path):
    base = {"w": torch.randn(1000)}
    states = [{"w": (base["w"].bfloat16() + 1e-3 * torch.randn(1000)).bfloat16()}]
    with pytest.warns(sg.SubGDWarning, match="rounding error becomes a direction"):
        extract(tmp_path, base, states)


def test_wildcards_over_shards_and_snapshots(tmp_path):
    base, states = family(network())
    base_file = as_safetensors(base, tmp_path / "base")
    for index, state in enumerate(states):
        as_shards(state, tmp_path / f"run-{index // 2}" / f"checkpoint-{index}")
    sg.Subspace.from_checkpoints(base_file, tmp_path / "run-0").save(tmp_path / "old.safetensors")
    with pytest.warns(sg.SubGDWarning, match="several snapshots"):
        space = sg.Subspace.from_checkpoints(base_file, tmp_path / "**" / "*.safetensors")
    assert_decomposes(space, base, states, NAMES)


def test_several_sharded_checkpoints_in_one_folder(tmp_path):
    base, states = family(nn.Linear(2, 2), 3)
    for site, state in enumerate(states):
        shards = {
            name: as_safetensors({name: state[name]}, tmp_path / f"{site}-0000{i}-of-00002").name
            for i, name in enumerate(state, start=1)
        }
        (tmp_path / f"{site}.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    arguments = as_safetensors(base, tmp_path / "base"), tmp_path / "*.safetensors"
    assert_decomposes(sg.Subspace.from_checkpoints(*arguments), base, states, base)
    (tmp_path / "2.safetensors.index.json").unlink()
    with pytest.raises(sg.InputError, match=r"has no 2\.safetensors\.index\.json"):
        sg.Subspace.from_checkpoints(*arguments)
