"""From bfloat16 checkpoints of distilgpt2's shape to a subspace file, with a cold page cache.

The peers load all the checkpoints, as the method's authors do, and write the basis.
"""

import os
import shutil
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

import subgd_fast as sg
from subgd_fast.reference import ops

from ..harness.limits import BARE_TRANSFER, evict, read_through, write_through
from ..harness.race import OURS, Contender, NotHereError, Race, Setting, relative_error
from ..harness.timing import seconds_per_call
from ..peers import svds

BUDGET = 10**9

_MOST_LOADED = 2 * 10**9  # bytes of differences, beyond which the peers are left out
_CHECKED_ROWS = 640

Answer = tuple[Tensor, Tensor]  # the singular values, and the first rows of the top direction


def extraction(setting: Setting, T: int, n: int, r: int = 16) -> Race:
    """The error is the larger of the singular values' and the top direction's."""
    read, written, out = 2 * n * (T + 1), 4 * n * (r + 1), setting.folder / "space"
    if shutil.disk_usage(setting.folder).free < 1.1 * (read + written):
        raise NotHereError(f"It needs {(read + written) / 1e9:.0f} GB of disk. Set TMPDIR.")
    files = _write_checkpoints(setting.folder, T, n)

    def start_cold() -> None:
        out.unlink(missing_ok=True)
        os.sync()
        evict(*files)

    def ours() -> None:
        sg.Extraction(files[0], files[1:], r, out=out, memory=BUDGET).save()

    def our_answer(_: None) -> Answer:
        stored = sg.Subspace.open(out)
        return (T * stored.contents.spectrum[:r]).sqrt(), stored.read(0, _CHECKED_ROWS)[0][:, 0]

    contenders = {OURS: Contender(ours, 1e-5, our_answer, start_cold)}
    if 4 * T * n <= _MOST_LOADED:
        for name, decompose in (
            ("load all, torch.svd_lowrank", svds.svd_lowrank),
            ("load all, Gram in float32", partial(svds.by_gram, dtype=torch.float32)),
        ):
            run = partial(_load_all, files, r, decompose, out)
            contenders[name] = Contender(run, 0.1, before=start_cold)
    needs = {"disk read": read, "disk write": written, "dgemm": n * T * (T + 2 * r)}

    def bare_transfer() -> float:
        def once() -> float:
            start_cold()
            reading = sum(seconds_per_call(partial(read_through, file)) for file in files)
            return reading + seconds_per_call(partial(write_through, out, written))

        return statistics.median(once() for _ in range(setting.least_rounds))

    return Race(contenders, _truth(files, r), _error, needs, {BARE_TRANSFER: bare_transfer})


def _shapes(n: int) -> dict[str, tuple[int, ...]]:
    """Returns distilgpt2's shapes, with each first axis cut so that about n of its 82 million
    weights are left."""
    matrices = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    matrices |= {"mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {
        f"h.{i}.{k}": s
        for i in range(6)
        for k, s in (matrices | {"ln_1": (768,), "ln_2": (768,)}).items()
    }
    for name, shape in (layers | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    kept = n / sum(torch.Size(shape).numel() for shape in shapes.values())
    return {name: (max(1, round(shape[0] * kept)), *shape[1:]) for name, shape in shapes.items()}


def _write_checkpoints(folder: Path, tasks: int, n: int) -> list[Path]:
    """Writes the base and the tasks' checkpoints, and returns their paths, the base's first. The
    tasks have one direction in common, and each has one of its own."""
    shapes = _shapes(n)
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    base, noise = (
        (0.02 * torch.randn(sum(sizes))).bfloat16(),
        0.002 * torch.randn(sum(sizes) + tasks),
    )
    files = [folder / f"{index}.safetensors" for index in range(tasks + 1)]
    for index, file in enumerate(files):
        weights = base
        if index:  # a shifted copy of noise is as good as fresh noise, and far quicker
            weights = (base + noise[: len(base)]).add_(
                noise[index:][: len(base)], alpha=index**-0.5
            )
        pieces = zip(shapes.items(), weights.split(sizes), strict=True)
        save_file({k: p.view(s).to(torch.bfloat16, copy=True) for (k, s), p in pieces}, file)
    return files


def _load_all(
    files: Sequence[Path], r: int, decompose: Callable[[Tensor, int], svds.Directions], out: Path
) -> Answer:
    def flat(file: Path) -> Tensor:
        return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])

    base = flat(files[0]).float()
    D = base.new_empty((len(files) - 1, len(base)))
    for row, file in zip(D, files[1:], strict=True):
        row.copy_(flat(file)).sub_(base)
    V, values = decompose(D, r)
    save_file({"basis": V.contiguous(), "mean": D.mean(dim=0)}, out)
    with out.open("rb+") as written:
        os.fsync(written.fileno())
    return values, V[:_CHECKED_ROWS, 0].clone()


def _truth(files: Sequence[Path], r: int) -> Answer:
    opened, tasks = [safe_open(file, "pt") for file in files], len(files) - 1
    gram, first = torch.zeros(tasks, tasks, dtype=torch.float64), list[Tensor]()
    for name in sorted(opened[0].keys()):
        weights = torch.stack([file.get_tensor(name).flatten() for file in opened])
        for block in weights.split(4096, dim=1):
            gram += ops.gram(D := block[1:].double() - block[0].double())
            if sum(part.shape[1] for part in first) < _CHECKED_ROWS:
                first.append(D)
    squares, U = torch.linalg.eigh(gram)
    top = torch.cat(first, dim=1)[:, :_CHECKED_ROWS].T @ U[:, -1] / squares[-1].sqrt()
    return squares.flip(0)[:r].sqrt(), top


def _error(answer: Answer, truth: Answer) -> float:
    either_sign = min(relative_error(sign * answer[1], truth[1]) for sign in (1, -1))
    return max(float((answer[0] / truth[0] - 1).abs().max()), either_sign)
