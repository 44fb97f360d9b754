"""`subgd extract` on checkpoints of distilgpt2's shape: time, peak memory, and how both grow.

It needs about 17 GB in the temporary folder, and Linux.
"""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

from subgd_fast.subspace.file_format import SubspaceFile

from .timing import matmul_flops

RANK, BUDGET = 16, 10**9

# Runs in a process of its own, whose peak is then the command's.
_MEASURED = """
import json, re, sys, time, torch
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
with_torch = peak()
from subgd_fast.cli.main import main
start = time.perf_counter()
assert main(sys.argv[1:]) == 0
print(json.dumps({"seconds": time.perf_counter() - start, "bytes": peak() - with_torch}))
"""


def gpt2_shapes(shrink):
    """With `shrink` times fewer parameters than distilgpt2's 82 million."""
    layers = {
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
    }
    shapes = {
        "wte.weight": (50257, 768),
        "wpe.weight": (1024, 768),
        "ln_f.weight": (768,),
        "ln_f.bias": (768,),
    }
    for block in range(6):
        for name, shape in (layers | {"ln_1": (768,), "ln_2": (768,)}).items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    return {name: (round(shape[0] / shrink), *shape[1:]) for name, shape in shapes.items()}


class Checkpoints:
    def __init__(self, folder, tasks, shrink):
        torch.manual_seed(0)
        shapes = gpt2_shapes(shrink)
        sizes = [torch.Size(shape).numel() for shape in shapes.values()]
        self.folder, self.tasks, self.size = folder, tasks, sum(sizes)
        self.files = [folder / f"{index}.safetensors" for index in range(tasks + 1)]
        base, shared = (0.02 * torch.randn(self.size)).bfloat16(), 0.002 * torch.randn(3, self.size)
        self.energy = 0.0
        for index, file in enumerate(self.files):
            weights = (base + torch.randn(3) @ shared).bfloat16() if index else base
            pieces = weights.split(sizes)
            save_file(
                {n: p.view(s).clone() for (n, s), p in zip(shapes.items(), pieces, strict=True)},
                file,
            )
            self.energy += float((weights.float() - base).square_().sum())
        os.sync()
        self.flops = self.size * tasks * (tasks + 2 * RANK)

    def evict(self):
        for file in self.files:
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def seconds_to_read(self):
        buffer, start = bytearray(4 << 20), time.perf_counter()
        for file in self.files:
            with file.open("rb", buffering=0) as opened:
                while opened.readinto(buffer):
                    pass
        return time.perf_counter() - start

    def seconds_to_write(self, size):
        buffer, start = os.urandom(4 << 20), time.perf_counter()
        with (self.folder / "scratch").open("wb", buffering=0) as file:
            for _ in range(size // len(buffer)):
                file.write(buffer)
            os.fsync(file.fileno())
        seconds = time.perf_counter() - start
        (self.folder / "scratch").unlink()
        return seconds

    def extract(self):
        """From a cold page cache."""
        self.evict()
        out = self.folder / "space"
        arguments = (
            "extract",
            "--base",
            *self.files,
            "--rank",
            RANK,
            "--memory",
            BUDGET,
            "-o",
            out,
        )
        printed = subprocess.check_output([sys.executable, "-c", _MEASURED, *map(str, arguments)])
        contents = SubspaceFile(out).contents
        assert contents.trace * self.tasks == pytest.approx(self.energy, rel=1e-4)
        assert contents.captured_energy(3) > 0.99
        measured = json.loads(printed.splitlines()[-1]) | {"written": out.stat().st_size}
        out.unlink()
        return measured


@pytest.fixture
def checkpoints(tmp_path):
    def make(tasks, shrink):
        (tmp_path / f"{tasks}-{shrink}").mkdir()
        return Checkpoints(tmp_path / f"{tasks}-{shrink}", tasks, shrink)

    yield make
    shutil.rmtree(tmp_path)


def test_extract(benchmark, report, checkpoints):
    full = checkpoints(tasks=32, shrink=1)
    run = benchmark.pedantic(full.extract, rounds=1)
    full.evict()
    read = full.seconds_to_read() + full.seconds_to_read()  # as its two passes find the cache
    compute, write = full.flops / matmul_flops(torch.float64), full.seconds_to_write(run["written"])
    detail = f"{run['seconds']:.1f} s; reading alone {read:.1f} s, arithmetic alone {compute:.1f} s"
    report(
        "share of the slower of reading and arithmetic",
        0.7,
        max(read, compute) / run["seconds"],
        detail,
    )
    detail = f"writing {run['written'] / 1e9:.1f} GB alone {write:.1f} s"
    report("share of reading and writing", None, (read + write) / run["seconds"], detail)
    report(
        "peak memory over torch's / budget",
        1,
        run["bytes"] / BUDGET,
        f"{run['bytes'] / 1e6:.0f} MB",
        at_most=True,
    )

    small = checkpoints(tasks=32, shrink=10)
    first = small.extract()
    many = checkpoints(tasks=320, shrink=10)
    for what, larger, second in (("parameters", full, run), ("tasks", many, many.extract())):
        growth = second["seconds"] / first["seconds"] / (larger.flops / small.flops)
        detail = f"{first['seconds']:.1f} s to {second['seconds']:.1f} s"
        report(f"10× the {what}: growth of time / of arithmetic", 1, growth, detail, at_most=True)
        detail = f"{first['bytes'] / 1e6:.0f} MB to {second['bytes'] / 1e6:.0f} MB"
        report(f"10× the {what}: growth of memory", None, second["bytes"] / first["bytes"], detail)
