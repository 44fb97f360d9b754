"""The whole SubGD.step(), against eager float32 torch and torch.compile."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import subgd_fast as sg
from subgd_fast.backends.basis import allocate
from subgd_fast.reference import ops
from subgd_fast.validation.sinusoids import network

from ..harness.race import OURS, Contender, Race, Setting, relative_error
from ..harness.timing import fastest, seconds_in_a_graph
from ..peers.steps import compiled_step, eager_step

_LR, _TENSORS = 1e-3, 64
# How far a step may be from that of the float32 basis in float64 arithmetic.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2, "float16": 1e-3, "int8": 3e-2}


def subgd_step(
    setting: Setting, n: int, r: int, storage: str = "float32", strided: bool = False
) -> Race:
    """Steps n parameters in 64 tensors. For n = 1,761, the model is the sinusoids' network. With
    `strided`, our first gradient has gaps between its values."""
    device, tolerance = setting.device, _TOLERANCES[storage]
    model = network(0) if n == 1761 else nn.ParameterList(torch.zeros(n).tensor_split(_TENSORS))
    params = list(model.to(device).parameters())
    for param in params:
        param.detach().zero_()  # so that the weights after one step are that step, unrounded
    grads = [torch.randn_like(param) for param in params]
    space = sg.Subspace.from_deltas(torch.randn(r, n, device=device), model)
    stored, w = space.to(storage), space.weights.to(device)

    def contender(
        make: Callable[[list[Tensor]], Callable], tolerance: float, held: int
    ) -> Contender:
        own: list[Tensor] = [copy.deepcopy(param) for param in params]
        step = partial(make(own), grads)
        step()  # compiles
        torch._foreach_zero_([param.detach() for param in own])
        return Contender(step, tolerance, lambda _: parameters_to_vector(own).detach(), None, held)

    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    if strided:
        params[0].grad = torch.stack([grads[0]] * 2, dim=-1)[..., 0]
    optimizer = sg.SubGD(model.named_parameters(), stored, _LR, backend=setting.backend)
    V = _in_the_faster_layout(space.basis(), w, grads)
    contenders = {
        OURS: Contender(
            optimizer.step,
            tolerance,
            lambda _: parameters_to_vector(params).detach(),
            held_bytes=stored.nbytes,
        ),
        "eager": contender(
            lambda own: eager_step(own, V, w, _LR), _TOLERANCES["float32"], V.nbytes + 8 * n
        ),
    }
    if setting.compiles:
        contenders["torch.compile"] = contender(
            lambda own: compiled_step(own, stored.operator.tiled().tiles, w, _LR),
            tolerance,
            stored.nbytes + 4 * n,
        )
    in_a_graph = {"seconds in a CUDA graph": partial(seconds_in_a_graph, optimizer.step, device)}
    return Race(
        contenders,
        _true_step(V, w, parameters_to_vector(grads)),
        relative_error,
        # The basis twice, the gradient once, and the parameters in and out.
        {"bandwidth": 2 * stored.nbytes + 3 * 4 * n},
        in_a_graph if device.type == "cuda" else {},
    )


def _in_the_faster_layout(V: Tensor, w: Tensor, grads: list[Tensor]) -> Tensor:
    """Copies V into the memory layout that is faster for the peer, on huge pages like our basis."""
    layouts = {
        "[n, r]": allocate(V.shape, V.dtype, V.device).copy_(V),
        "[r, n]": allocate(V.T.shape, V.dtype, V.device).copy_(V.T).T,
    }
    scratch = [torch.zeros_like(grad) for grad in grads]
    steps = {k: partial(eager_step(scratch, each, w, _LR), grads) for k, each in layouts.items()}
    return layouts[fastest(steps, max(1, min(200, 10**7 // V.numel())), V.device)]


def _true_step(V: Tensor, w: Tensor, g: Tensor) -> Tensor:
    blocks = list(zip(V.split(1 << 14), g.split(1 << 14), strict=True))
    p = sum(ops.project(rows.double(), part.double()) for rows, part in blocks)
    return torch.cat([ops.back_project(rows.double(), -_LR * w * p) for rows, _ in blocks])
