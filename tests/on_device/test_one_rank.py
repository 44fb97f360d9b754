"""A job of one rank, which still makes every exchange: through NCCL on a GPU."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.functional import mse_loss

import subgd_fast as sg

from ..helpers import assert_near, flat, mlp, random_space, regression_tasks
from .conftest import SIMULATING
from .device import DEVICE, HOST


@pytest.fixture(scope="module", autouse=True)
def _job():
    with pytest.MonkeyPatch.context() as patch:
        for library in ("GLOO", "NCCL"):
            patch.setenv(f"{library}_SOCKET_IFNAME", "lo")
        backend = "gloo" if SIMULATING else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def fleet(device, distributed, _):
    tasks = regression_tasks([5, 8, 6])
    return sg.finetune(mlp(), tasks, mse_loss, 2, device=device, distributed=distributed).deltas


def extraction(device, distributed, folder):
    for index in range(6):
        save_file({"w": torch.randn(333)}, folder / f"{index}.safetensors")
    base, *files = sorted(folder.glob("*.safetensors"))
    options = {"method": "randomized", "device": device, "distributed": distributed}
    sg.Extraction(base, files, 2, out=folder / "out", **options).save()
    return sg.Subspace.load(folder / "out").basis()


def step(device, distributed, _):
    model, space = mlp().to(device), random_space(mlp())
    optimizer = sg.SubGD(model.named_parameters(), space, distributed=distributed)
    model(torch.ones(1, 3, device=device)).sum().backward()
    optimizer.step()
    return flat(model)


@pytest.mark.parametrize("device", [HOST, DEVICE], ids=["host", "device"])
@pytest.mark.parametrize("call", [fleet, extraction, step])
def test_as_without_a_job(call, device, tmp_path, monkeypatch):
    exchanges, all_reduce, results = [], dist.all_reduce, []
    monkeypatch.setattr(dist, "all_reduce", lambda *a, **k: exchanges.append(all_reduce(*a, **k)))
    for distributed in (False, True):
        torch.manual_seed(0)
        results.append(call(device, distributed, tmp_path).cpu())
    assert_near(*results)
    assert exchanges
