"""The whole SubGD.step() in a factored basis, beside a step of plain SGD."""

import copy
import json
import statistics
from functools import partial

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting, relative_error
from ..harness.timing import seconds_per_call

_ADAPTER_RANK = 16


def factored_step(setting: Setting, layers: int, m: int, R: int, dtype: str = "float32") -> Race:
    """Square matrices of `dtype`, and bfloat16 adapters whose ranks add up to R. The peer is the
    reference back end, which is eager torch."""
    model = nn.Sequential(
        *(nn.Linear(m, m, False, setting.device, getattr(torch, dtype)) for _ in range(layers))
    )
    torch._foreach_zero_([param.detach() for param in model.parameters()])
    for task in range(R // _ADAPTER_RANK):
        (folder := setting.folder / f"adapter{task}").mkdir()
        factors = {
            f"base_model.model.{layer}.lora_{factor}.weight": torch.randn(shape).bfloat16()
            for layer in range(layers)
            for factor, shape in (("A", (_ADAPTER_RANK, m)), ("B", (m, _ADAPTER_RANK)))
        }
        save_file(factors, folder / "adapter_model.safetensors")
        config = {"r": _ADAPTER_RANK, "lora_alpha": _ADAPTER_RANK}
        (folder / "adapter_config.json").write_text(json.dumps(config))
    space = sg.Subspace.from_checkpoints(model, setting.folder / "adapter*", form="factored")
    grads = [torch.randn_like(param) for param in model.parameters()]

    def with_gradients() -> nn.Sequential:
        own = copy.deepcopy(model)
        for param, grad in zip(own.parameters(), grads, strict=True):
            param.grad = grad
        return own

    def contender(backend: str) -> Contender:
        own = with_gradients()
        optimizer = sg.SubGD(own.named_parameters(), space, backend=backend)

        def last_matrix(_: object) -> Tensor:
            return own.get_parameter(f"{layers - 1}.weight").detach().to(torch.float32, copy=True)

        return Contender(optimizer.step, 1e-4 if dtype == "float32" else 1e-2, last_matrix)

    def plain_seconds() -> float:
        step = torch.optim.SGD(with_gradients().parameters(), 1e-3, fused=True).step
        timed = partial(seconds_per_call, step, 2, setting.device)
        return statistics.median(timed() for _ in range(5))

    size = sum(grad.nbytes for grad in grads)
    return Race(
        {OURS: contender(setting.backend), "eager": contender("reference")},
        "eager",
        relative_error,
        {"bandwidth": 3 * size + 2 * space.nbytes},
        {"seconds of a plain SGD step": plain_seconds},
    )
