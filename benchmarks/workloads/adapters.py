"""LoRA adapters of large models: extraction, fine-tuning on a shared base, and adapting."""

import json
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

import subgd_fast as sg
from subgd_fast.storage.safetensors_file import Specs, lay_out

from ..harness.race import OURS, Contender, NotHereError, Race, Setting, relative_error

BUDGET = 2 * 10**9

Batch = dict[str, Tensor]

_GPT2 = {"c_attn": (2304, 768), "attn_proj": (768, 768), "c_fc": (3072, 768), "proj": (768, 3072)}
# The adapted matrices, the rank and type of the adapters, and the weights that they leave alone.
_SHAPES: dict[str, tuple[dict[str, tuple[int, int]], int, torch.dtype, int]] = {
    "toy": ({"q": (90, 60), "v": (60, 90)}, 2, torch.float32, 100),
    "distilgpt2": (
        {f"h.{i}.{name}": shape for i in (4, 5) for name, shape in _GPT2.items()},
        *(8, torch.float32, 68 * 10**6),
    ),
    "7B": (
        {f"layers.{i}.{name}_proj": (4096, 4096) for i in range(32) for name in "qv"},
        *(16, torch.bfloat16, 5_665 * 10**6),
    ),
}
_MOST_DENSE = 10**8  # parameters, beyond which the dense form is left out


def adapter_extraction(setting: Setting, shape: str, T: int, r: int) -> Race:
    """From adapter folders in the page cache to a file. The error is that of the eigenvalues."""
    matrices, rank, dtype, _ = _SHAPES[shape]
    size = T * rank * dtype.itemsize * sum(m + k for m, k in matrices.values())
    if shutil.disk_usage(setting.folder).free < 2.2 * size:
        raise NotHereError(f"It needs {2.2 * size / 1e9:.0f} GB of disk. Set TMPDIR.")
    base, folders = _write_base(setting.folder, shape), _write_adapters(setting.folder, shape, T)

    def extracted(form: str) -> Contender:
        out = setting.folder / form

        def run() -> None:
            sg.Extraction(base, folders, r, out=out, form=form, memory=BUDGET).save()

        def eigenvalues(_: None) -> Tensor:
            return sg.Subspace.open(out).contents.spectrum[:r]

        return Contender(run, 1e-4, eigenvalues, lambda: out.unlink(missing_ok=True))

    bare = "the factors' Gram matrix in float32, and no file"
    contenders = {
        OURS: extracted("factored"),
        bare: Contender(lambda: _eigenvalues(folders, matrices, rank)[:r], 0),
    }
    if sum(m * k for m, k in matrices.values()) <= _MOST_DENSE:
        contenders["the dense form"] = extracted("dense")
    adapters = sum((folder / "adapter_model.safetensors").stat().st_size for folder in folders)
    figures = {
        "file over adapters": lambda: (setting.folder / "factored").stat().st_size / adapters
    }
    needs = {
        "dgemm": (T * rank) ** 2 * sum(m + k for m, k in matrices.values()),
        "disk write": size,
    }
    return Race(contenders, bare, relative_error, needs, figures)


def _write_base(folder: Path, shape: str) -> Path:
    """Of zeros, in a file with holes."""
    matrices, _, dtype, others = _SHAPES[shape]
    specs: Specs = {f"{name}.weight": (dtype, own) for name, own in matrices.items()}
    header, _, size = lay_out(specs | {"others.weight": (dtype, (others,))}, {})
    with (path := folder / "base.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(size)
    return path


def _write_adapters(folder: Path, shape: str, tasks: int) -> list[Path]:
    """A shifted copy of noise is as good as fresh noise, and far quicker."""
    matrices, rank, dtype, _ = _SHAPES[shape]
    noise = (0.02 * torch.randn(1 << 22)).to(dtype)

    def drawn(*sizes: int) -> Tensor:
        count = sizes[0] * sizes[1]
        return noise[int(torch.randint(len(noise) - count, ())) :][:count].view(sizes).clone()

    folders = [folder / f"adapter{task}" for task in range(tasks)]
    for own in folders:
        own.mkdir()
        factors = {
            f"base_model.model.{name}.lora_{factor}.weight": drawn(*sizes)
            for name, (m, k) in matrices.items()
            for factor, sizes in (("A", (rank, k)), ("B", (m, rank)))
        }
        save_file(factors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folders


def _eigenvalues(folders: list[Path], matrices: dict[str, tuple[int, int]], rank: int) -> Tensor:
    files, T = [safe_open(f / "adapter_model.safetensors", "pt") for f in folders], len(folders)
    gram = torch.zeros(T, T, dtype=torch.float64)
    for name in matrices:
        A, B = (
            [file.get_tensor(f"base_model.model.{name}.lora_{factor}.weight") for file in files]
            for factor in "AB"
        )
        As, Bs = torch.cat(A).float(), torch.cat(B, dim=1).float()
        gram += (As @ As.T).mul_(Bs.T @ Bs).view(T, rank, T, rank).sum(dim=(1, 3))
    return torch.linalg.eigvalsh(gram).flip(0) / T


def _with_lora(model: str, adapted: str, tokens: int) -> tuple[Any, Callable[[], Batch]]:
    """A model of a real class and shape with random weights, and a maker of one task."""
    if not find_spec("peft"):
        raise NotHereError("It needs PEFT and Transformers. Install them with pip.")
    import peft
    import transformers

    toy: dict[str, Any] = {"n_embd": 16, "n_head": 2, "vocab_size": 99, "eos_token_id": 0}
    base: Any
    if model == "bert-base":
        base = transformers.BertForSequenceClassification(transformers.BertConfig())
        targets, layers = ["query", "value"], 12
    else:
        sizes = {"n_layer": 6, "bos_token_id": 0, **(toy if model == "toy" else {})}
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        targets, layers = ["c_attn", "c_proj", "c_fc"], 6
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=targets,
        layers_to_transform=list(range(0 if adapted == "all" else 2 * layers // 3, layers)),
        fan_in_fan_out=model != "bert-base",
    )

    def task() -> Batch:
        ids = torch.randint(base.config.vocab_size, (1, tokens))
        return {"input_ids": ids, "labels": ids[:, 0] % 2 if model == "bert-base" else ids}

    return peft.get_peft_model(base, config).eval(), task


def _least_work(model: Any, adapted: str, tokens: int, passes: int) -> float:
    """Of the frozen matrices: forward and backward from the first adapter on, and once below."""
    weights = {n: p.numel() for n, p in model.named_parameters() if p.ndim == 2}
    in_blocks = sum(size for n, size in weights.items() if ".h." in n or ".layer." in n)
    head = sum(size for name, size in weights.items() if "wte" in name)
    below = 0 if adapted == "all" else 2 * in_blocks / 3
    return 2 * tokens * (below + 2 * passes * (in_blocks - below + head))


def peft_finetune(
    setting: Setting, model: str, adapted: str, T: int, steps: int, tokens: int = 32
) -> Race:
    """The loop does a quarter of the tasks. It uses plain SGD, whose answers can be compared."""
    wrapped, task = _with_lora(model, adapted, tokens)
    wrapped.to(setting.device)
    tasks = [{name: x.to(setting.device) for name, x in task().items()} for _ in range(T)]
    params = [param for param in wrapped.parameters() if param.requires_grad]
    start, some, lr = [param.detach().clone() for param in params], max(T // 4, 1), 1e-2

    def loop() -> Tensor:
        deltas = []
        for batch in tasks[:some]:
            optimizer = torch.optim.SGD(params, lr, fused=True)
            for _ in range(steps):
                optimizer.zero_grad()
                wrapped(**batch).loss.backward()
                optimizer.step()
            with torch.no_grad():
                deltas.append(torch.cat([d.flatten() for d in torch._foreach_sub(params, start)]))
                torch._foreach_copy_(params, start)
        return torch.stack(deltas)

    def ours() -> Tensor:
        return sg.finetune(wrapped, tasks, None, steps, lr, optimizer="sgd").deltas[:some]

    contenders = {OURS: Contender(ours, 1e-2), "PEFT loop": Contender(loop, 0, scale=T / some)}
    needs = {"sgemm": T * _least_work(wrapped, adapted, tokens, steps)}
    return Race(contenders, "PEFT loop", relative_error, needs)


def factored_adapt(setting: Setting, model: str, known: int, r: int, T: int, steps: int) -> Race:
    """In the subspace of adapters on the last third, at 32 tokens a task."""
    wrapped, task = _with_lora(model, "last third", 32)
    for number in range(known):
        with torch.no_grad():
            for param in (param for param in wrapped.parameters() if param.requires_grad):
                param.normal_(std=0.02)
        wrapped.save_pretrained(setting.folder / str(number), save_embedding_layers=False)
    base, tasks = wrapped.unload().requires_grad_().to(setting.device), [task() for _ in range(T)]

    def adapting(form: str) -> Contender:
        space = sg.Subspace.from_checkpoints(base, setting.folder, r, form=form).to(setting.device)

        def run() -> Any:
            return sg.adapt(base, space, tasks, None, 100, steps).coefficients

        return Contender(run, 1e-2, held_bytes=space.nbytes)

    contenders = {OURS: adapting("factored"), "the dense basis": adapting("dense")}
    needs = {"sgemm": T * _least_work(base, "last third", 32, steps)}
    return Race(contenders, "the dense basis", relative_error, needs)
