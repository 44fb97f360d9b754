"""The job behind test_ranks.py: each work on rank 0 alone and on all ranks, in turn.

Each rank is held to one core. Otherwise one process's reading and writing threads would use two.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.validation.sinusoids import network

from .timing import seconds_per_call

ROUNDS = 3


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def measured(run, distributed):
    """Seconds, the growth of this rank's peak memory, and the result."""
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    result = run(distributed=distributed) if distributed or dist.get_rank() == 0 else None
    seconds, grown = time.perf_counter() - start, resident_bytes("VmHWM") - before
    dist.barrier()
    return seconds, grown, result


def compare(run, summary):
    rounds = []
    for _ in range(ROUNDS):
        row, summaries = {}, []
        for name, distributed in (("alone", False), ("together", True)):
            row[name], row[f"{name} bytes"], result = measured(run, distributed)
            summaries += [summary(result)] if dist.get_rank() == 0 else []
        if summaries:
            torch.testing.assert_close(*summaries)
        rounds.append(row)
    return rounds


def extraction(folder, tasks, size, **options):
    files, out = [folder / f"{i}.safetensors" for i in range(tasks + 1)], folder / "space"
    if dist.get_rank() == 0 and not files[0].exists():
        for index, file in enumerate(files):
            save_file({"w": (0.99**index * torch.randn(size)).bfloat16()}, file)
        os.sync()

    def run(distributed):
        sg.Extraction(files[0], files[1:], 16, out=out, distributed=distributed, **options).save()

    def last_rows(_):
        rows = sg.Subspace.open(out).read(size - 640, size)[0]
        out.unlink()  # or the next run would pay for deleting it
        return rows

    return compare(run, last_rows)


def finetuning():
    tasks = [(x, (x + torch.randn(())).sin()) for x in torch.randn(512, 512, 1)]
    run = partial(sg.finetune, network(0), tasks, mse_loss, 300, 1e-3, 64)
    return compare(run, lambda tuned: tuned.deltas)


def sharded_step(folder, rank=16):
    def stack():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(32)))

    def with_its_rows(model, distributed):
        optimizer = sg.SubGD(model.named_parameters(), sg.Subspace.open(folder / "steps"))
        assert optimizer.basis_bytes  # which reads them, if it has not yet
        return optimizer

    alone, mesh = stack(), init_device_mesh("cpu", (dist.get_world_size(),))
    if dist.get_rank() == 0:
        sg.Subspace.random(alone, rank).save(folder / "steps")
    dist.barrier()
    models, optimizers, grown = {False: alone, True: fully_shard(stack(), mesh=mesh)}, {}, {}
    for sharded, model in models.items():
        model(torch.ones(1, 512)).sum().backward()
        _, grown[sharded], optimizers[sharded] = measured(partial(with_its_rows, model), sharded)

    def steps(distributed):
        for _ in range(10):
            optimizers[distributed].step()
        return next(iter(optimizers[distributed].state.values()))["coefficients"].clone()

    rounds = compare(steps, lambda coefficients: coefficients / coefficients.norm())
    exchange = seconds_per_call(partial(dist.all_reduce, torch.zeros(rank)), 200)
    sizes = {"alone bytes": grown[False], "together bytes": grown[True], "exchange": exchange}
    return [{**row, **sizes, "basis bytes": optimizers[True].basis_bytes} for row in rounds]


if __name__ == "__main__":
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    work, folder = sys.argv[1], Path(sys.argv[2])
    rounds = {
        "extraction of 64 x 4M": partial(extraction, folder, 64, 4_000_000),
        "extraction of 256 x 2M": partial(extraction, folder, 256, 2_000_000),
        "a sketch of 64 x 4M": partial(extraction, folder, 64, 4_000_000, method="sketch"),
        "fine-tuning": finetuning,
        "ten FSDP2 steps": partial(sharded_step, folder),
    }[work]()
    if dist.get_rank() == 0:
        print(json.dumps(rounds))
    dist.destroy_process_group()
