"""The job behind ranks.py: each workload on rank 0 alone and on all ranks, in turn.

Each rank is held to one core. Otherwise one process's reading and writing threads would use two.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.validation.memory import watch_peak

from ..harness.race import Lane, relative_error
from ..harness.timing import CPU, seconds_per_call
from .sinusoids import draw, flops_of_a_step, mlp

_RANK = 16


class Job(NamedTuple):
    run: Callable[[bool], Any]  # on all ranks, or alone
    answer: Callable[[Any], Tensor]  # on rank 0
    needs: Mapping[str, float]
    held_bytes: tuple[int, int] = (0, 0)  # when alone, and on each rank when together
    figures: Mapping[str, float] = {}


def extraction(folder: Path, T: int, n: int, method: str = "exact") -> Job:
    files, out = [folder / f"{i}.safetensors" for i in range(T + 1)], folder / "space"
    if dist.get_rank() == 0:
        for index, file in enumerate(files):
            save_file({"w": (0.99**index * torch.randn(n)).bfloat16()}, file)
        os.sync()

    def run(distributed: bool) -> None:
        sg.Extraction(
            files[0], files[1:], _RANK, out=out, distributed=distributed, method=method
        ).save()

    def last_rows(_: None) -> Tensor:
        rows = sg.Subspace.open(out).read(n - 640, n)[0]
        out.unlink()  # or the next run would pay for deleting it
        return rows

    return Job(run, last_rows, {"disk write": 4 * n * (_RANK + 1), "dgemm": 2 * T * n * _RANK})


def finetune(folder: Path, T: int, steps: int) -> Job:
    model, (tasks,) = mlp(), draw(T, 512)

    def run(distributed: bool) -> Tensor:
        return sg.finetune(model, tasks, mse_loss, steps, 1e-3, 64, distributed=distributed).deltas

    return Job(run, lambda deltas: deltas, {"sgemm": T * steps * flops_of_a_step(model, 64)})


def fsdp2_steps(folder: Path, layers: int, steps: int) -> Job:
    def stack() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(layers)))

    alone, mesh = stack(), init_device_mesh("cpu", (dist.get_world_size(),))
    if dist.get_rank() == 0:
        sg.Subspace.random(alone, _RANK).save(folder / "space")
    dist.barrier()
    optimizers = []
    fully_shard(sharded := stack(), mesh=mesh)
    for model in (alone, sharded):
        model(torch.ones(1, 512)).sum().backward()
        optimizers.append(sg.SubGD(model.named_parameters(), sg.Subspace.open(folder / "space")))

    def run(distributed: bool) -> Tensor:
        for _ in range(steps):
            optimizers[distributed].step()
        return next(iter(optimizers[distributed].state.values()))["coefficients"].clone()

    held = optimizers[0].basis_bytes, optimizers[1].basis_bytes
    exchange = seconds_per_call(partial(dist.all_reduce, torch.zeros(_RANK)), 200)
    needs = {"bandwidth": 2 * steps * held[0]}
    return Job(run, lambda c: c, needs, held, {"seconds of an all-reduce": exchange})


def _once(job: Job, distributed: bool) -> tuple[float, int, Tensor | None]:
    results, peak = list[Any](), watch_peak(CPU)
    dist.barrier()
    takes_part = distributed or dist.get_rank() == 0
    seconds = seconds_per_call(lambda: results.append(job.run(distributed))) if takes_part else 0
    peak_bytes = (peak() or 0) + job.held_bytes[distributed]
    dist.barrier()
    return seconds, peak_bytes, job.answer(results[0]) if dist.get_rank() == 0 else None


def main(name: str, folder: str, rounds: str, sizes: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    jobs: dict[str, Callable[..., Job]] = {
        f.__name__: f for f in (extraction, finetune, fsdp2_steps)
    }
    job = jobs[name](Path(folder), **json.loads(sizes))
    runs = [(_once(job, False), _once(job, True)) for _ in range(int(rounds))]
    if dist.get_rank() == 0:
        (*_, truth), (*_, answer) = last = runs[-1]
        assert answer is not None
        assert truth is not None
        errors = None, relative_error(answer, truth)
        lanes = [Lane([run[i][0] for run in runs], errors[i], last[i][1]) for i in (0, 1)]
        print(json.dumps([*lanes, job.needs, job.figures]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
