"""DDP and FSDP2, each rank on its own part of a batch, against one process on all of it."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import subgd_fast as sg
from subgd_fast.subspace.sharding import whole

from ..checkpoints.test_lora import factors, write_adapter
from ..helpers import (
    OPTIMIZERS,
    ROOT,
    assert_near,
    every_optimizer,
    mlp,
    not_the_base,
    random_space,
)
from .ranks import is_last, once


def flat(model):
    return torch.cat([whole(param.detach()).double().flatten() for param in model.parameters()])


def train(model, optimizer, seeds, divided=True, context=nullcontext):
    dtype, step = next(model.parameters()).dtype, getattr(optimizer, "step", optimizer)
    for seed in seeds:
        batch = torch.randn(12, 4, generator=torch.Generator().manual_seed(seed)).to(dtype)
        if divided:
            batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
        model.zero_grad()
        with context():
            mse_loss(model(batch[:, :3]), batch[:, 3:]).backward()
        step()
    return flat(model)


def assert_as_alone(result, make, space):
    model = mlp(13)
    start = flat(model)
    expected = train(model, make(model.named_parameters(), space), range(3), divided=False)
    assert_near(result - start, expected - start, 1e-4)


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@pytest.fixture
def exchanges(monkeypatch):
    """The size of each tensor that is all-reduced from Python."""
    sizes, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(
        dist, "all_reduce", lambda t, **k: sizes.append(t.numel()) or all_reduce(t, **k)
    )
    return sizes


@every_optimizer
def test_ddp(make):
    space, model = random_space(mlp(13)), DistributedDataParallel(mlp(13))
    assert_as_alone(train(model, make(model.named_parameters(), space), range(3)), make, space)


@pytest.mark.parametrize("name", ["SubGD", "SubAdam"])
def test_ddp_exchanging_only_the_projection(name, exchanges):
    space, model = random_space(mlp(13)), DistributedDataParallel(mlp(13))
    optimizer = OPTIMIZERS[name](model.named_parameters(), space, distributed=True)
    exchanges.clear()
    result = train(model, optimizer, range(3), context=model.no_sync)
    assert exchanges == [space.rank] * 3
    assert_as_alone(result, OPTIMIZERS[name], space)


@every_optimizer
@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_fsdp(storage, make, shared):
    """The last layer has one row, so most ranks hold nothing of it."""
    space, model = random_space(mlp(13)).to(storage), sharded(mlp(13))
    once(lambda: space.save(shared / "space"))
    optimizer = make(model.parameters(), sg.Subspace.open(shared / "space"))
    assert optimizer.subspace.identity == space.identity
    assert_as_alone(train(model, optimizer, range(3)), make, space)


@pytest.mark.parametrize("options", [{"form": "factored"}, {"form": "dense", "per_tensor": True}])
def test_fsdp_with_a_block_for_each_tensor(options, shared):
    model, folders = mlp(13), [shared / f"adapter{task}" for task in range(4)]
    whole = {
        n: p.detach() for n, p in model.named_parameters() if n not in ("2.weight", "6.weight")
    }
    drawn = [
        {name: param + torch.randn_like(param) for name, param in whole.items()}
        | factors("2", 2, 13, 13)[0]
        | factors("6", 1, 1, 13)[0]
        for _ in folders
    ]
    once(lambda: list(map(write_adapter, folders, drawn)))
    space, make = sg.Subspace.from_checkpoints(model, folders, 3, **options), OPTIMIZERS["SubGD"]
    result = train(model, make(sharded(model).named_parameters(), space), range(3))
    assert_as_alone(result, make, space)


def test_a_rank_reads_its_rows_and_exchanges_r_numbers(shared, exchanges):
    space, model = random_space(mlp(200)), sharded(mlp(200))
    once(lambda: space.save(shared / "space"))
    stored, rows = sg.Subspace.open(shared / "space"), []
    assert stored.identity
    read = stored.read
    stored.read = lambda start, stop: rows.append(stop - start) or read(start, stop)
    optimizer = sg.SubGD(model.named_parameters(), stored)
    share = 1 / dist.get_world_size() + 0.015
    assert sum(rows) < share * space.size
    assert optimizer.basis_bytes < share * space.nbytes
    model(torch.ones(1, 3)).sum().backward()
    exchanges.clear()
    optimizer.step()
    assert exchanges == [space.rank]


@every_optimizer
def test_sharding_after_the_optimizer_is_made(make, shared):
    """As Accelerate and the Trainer do, though only on GPUs."""
    space, model = random_space(mlp(13)), mlp(13)
    once(lambda: space.save(shared / "space"))
    stored = sg.Subspace.open(shared / "space")
    read, stored.read = stored.read, None  # no row is needed yet
    optimizer = make(model.named_parameters(), stored)
    stored.read, optimizer.param_groups[0]["params"] = read, list(sharded(model).parameters())
    optimizer.load_state_dict(optimizer.state_dict())
    assert_as_alone(train(model, optimizer, range(3)), make, space)


def test_sharding_after_the_optimizer_is_made_compares_the_subspaces():
    model, spaces = mlp(13), [random_space(mlp(13)) for _ in range(2)]
    optimizer = sg.SubGD(model.named_parameters(), spaces[is_last()])
    optimizer.param_groups[0]["params"] = list(sharded(model).parameters())
    with pytest.raises(sg.InputError, match="differ in the subspace"):
        train(model, optimizer, range(1))


def test_replicas_of_shards_and_a_parameter_that_is_left_whole():
    make, space, count = OPTIMIZERS["SubGD"], random_space(mlp(13)), dist.get_world_size()
    for shape in ((count, 1), (1, count)):
        model = mlp(13)
        left = model[4].bias
        left.register_hook(lambda grad: (dist.all_reduce(mean := grad / count), mean)[1])
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        optimizer = make(sharded(model, mesh, ignored_params={left}).named_parameters(), space)
        assert_as_alone(train(model, optimizer, range(3)), make, space)


def test_a_compiled_sharded_step():
    make, space, model = OPTIMIZERS["SubGD"], random_space(mlp(13)), sharded(mlp(13))
    step = torch.compile(
        make(model.named_parameters(), space).step, backend="eager", fullgraph=True
    )
    assert_as_alone(train(model, step, range(3)), make, space)


@not_the_base
@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_from_a_distributed_checkpoint(dtype, make, shared):
    space = random_space(mlp(13))

    def start():
        model = sharded(mlp(13).to(dtype))
        return model, make(model.named_parameters(), space)

    def state_of(pair):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair), strict=True)
        )

    first, resumed = start(), start()
    train(*first, range(2))
    dcp.save(state_of(first), checkpoint_id=shared)
    dcp.load(state := state_of(resumed), checkpoint_id=shared)
    set_state_dict(*resumed, **state)
    assert torch.equal(train(*resumed, range(2, 5)), train(*first, range(2, 5)))


@every_optimizer
def test_all_ranks_skip_a_gradient_that_is_not_finite_on_one(make):
    model = sharded(mlp(13))
    optimizer = make(model.named_parameters(), random_space(mlp(13)))
    model(torch.ones(1, 3)).sum().backward()
    if is_last():
        model[2].weight.grad.to_local()[0, 0] = torch.nan
    with pytest.warns(sg.SubGDWarning, match="not finite"):
        optimizer.step()
    assert torch.equal(flat(model), flat(mlp(13)))


def test_what_is_not_supported_is_refused_by_name():
    space, spaces = random_space(mlp(6)), [random_space(mlp(6)) for _ in range(2)]
    by_columns = sharded(mlp(6), shard_placement_fn=lambda p: Shard(int(p.shape == (6, 6))))
    first = FullyShardedDataParallel(mlp(6), device_id=torch.device("cpu"), use_orig_params=True)
    for message, model, subspace, options in (
        (r"'2.weight' is sharded by the placements \(Shard\(dim=1\),\)", by_columns, space, {}),
        (r"sharded by FullyShardedDataParallel \(FSDP1\)", first, space, {}),
        ("averaged these gradients already", sharded(mlp(6)), space, {"distributed": True}),
        ("differ in the subspace", sharded(mlp(6)), spaces[is_last()], {}),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.SubGD(model.named_parameters(), subspace, **options)


@not_the_base
def test_the_manuals_recipes(shared, monkeypatch):
    monkeypatch.chdir(shared)
    page, names = (ROOT / "docs" / "distributed.md").read_text(), {}
    monkeypatch.setattr(dist, "init_process_group", lambda *_: None)  # this job has one already
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert not torch.equal(flat(names["sharded"]), flat(names["model"]))
