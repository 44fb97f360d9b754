"""Small problems on which backend="auto" compares a GPU kernel with the reference, before use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..reference import networks as nets
from ..reference import ops
from ..reference.losses import Loss
from .basis import Tiles
from .interface import HALF_TYPES, Backend, Differences, Plan, Slot, SubAdamGroup
from .networks import Job, LoopSettings, Unsupported
from .reference import ReferenceBackend

_TOLERANCE = 1e-4
_RANK = 37


# A check raises unless the kernels give the reference's results. Equal checks run only once.
Check = Callable[[Backend, torch.device], None]


class _Numbers:
    """Draws the same random numbers on every device, and leaves the caller's generators alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._device)

    def plan(self, backend: Backend, storage: torch.dtype, slots: Sequence[Slot]) -> Plan:
        size = sum(torch.Size(slot.shape).numel() for slot in slots)
        self.basis = Tiles.from_dense(self(size, _RANK) / size**0.5, storage)
        self.weights = self(_RANK).abs()
        return backend.plan(self.basis, self.weights, slots)


def _expect(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for result, true in zip(results, expected, strict=True):
        result, true = result.detach().cpu().double(), true.detach().cpu().double()
        if not (error := float((result - true).abs().max() / true.abs().max())) <= _TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.1g} of the reference's result")


def _as_reference(
    name: str,
    run: Callable[[Backend, _Numbers], Sequence[Tensor]],
    backend: Backend,
    device: torch.device,
) -> None:
    expected = run(ReferenceBackend(), _Numbers(torch.device("cpu")))
    _expect(name, run(backend, _Numbers(device)), expected)


@dataclass(frozen=True)
class OptimizerSteps:
    storage: torch.dtype

    def __call__(self, backend: Backend, device: torch.device) -> None:
        _as_reference("the step", self._run, backend, device)

    def _run(self, backend: Backend, draw: _Numbers) -> list[Tensor]:
        params = [draw(31, 47).T, draw(5).bfloat16(), draw(700)]
        slots = [Slot(str(i), tuple(param.shape), i % 2) for i, param in enumerate(params)]
        plan, residual = draw.plan(backend, self.storage, slots), 0 * draw(5)
        residuals = [None, residual, None]
        for param in params:
            param.requires_grad_().grad = draw(*param.shape).to(param.dtype)
        state = draw(2, 3, _RANK).abs()
        plan.subgd_step(params, residuals, [(0.5, 0.9, 0.1, True, c, m) for c, m, _ in state])
        adam: list[SubAdamGroup] = [
            (0.5, 0.9, 0.99, 1e-3, 0.1, c, m, v, 0 * draw() + 2) for c, m, v in state
        ]
        # A GPU compiler makes other code where a parameter is strided, and where a gradient is.
        params[0] = params[0].detach().contiguous().requires_grad_()
        params[0].grad = draw(31, 47).T
        plan.subadam_step(params, residuals, adam)
        return [params[0], params[1].float() + residual, params[2], state]


@dataclass(frozen=True)
class FactoredSteps:
    storage: torch.dtype

    def __call__(self, backend: Backend, device: torch.device) -> None:
        _as_reference("the step in a factored basis", self._run, backend, device)

    def _run(self, backend: Backend, draw: _Numbers) -> list[Tensor]:
        results = []
        # A GPU compiler makes different code for aligned rows and for ragged, transposed ones.
        for W in (draw(144, 272).bfloat16(), draw(131, 75).T):
            left, right = ((20 * draw(_RANK, n)).clamp(-127, 127).to(self.storage) for n in W.shape)
            residual = 0 * draw(W.numel()) if W.dtype in HALF_TYPES else None
            results.append(backend.factored_project(left, right, W))
            backend.factored_back_project(left, right, draw(_RANK) / 2000, W, residual)
            results.append(W if residual is None else W.float().view(-1) + residual)
        return results


@dataclass(frozen=True)
class FleetSteps:
    storage: torch.dtype = torch.float32

    def __call__(self, backend: Backend, device: torch.device) -> None:
        _as_reference("a fleet's step", self._run, backend, device)
        stack = nets.Linear(3, 9, 0, 27), nets.Activation(9, 9, "tanh"), nets.Linear(9, 2, 36, 54)
        for layers in (stack, (nets.Euler(1, 2, 2, 0.1, False, stack),)):
            draw = _Numbers(device)
            try:
                self._check_descent(backend, nets.Network(layers, 56, draw(0)), draw)
            except Unsupported:
                return

    def _run(self, backend: Backend, draw: _Numbers) -> list[Tensor]:
        plan = draw.plan(backend, self.storage, [Slot("theta", (1100,))])
        rates, coefficients, (grads, theta, *moments) = draw(70), draw(70, _RANK), draw(4, 70, 1100)
        plan.fleet_subgd_step(rates, grads, theta, coefficients)
        mean, square = moments[0], moments[1].abs()
        backend.fleet_adam_step(rates, grads, theta, mean, square, 3, 0.9, 0.99, 1e-3)
        U, sigma, Vh = backend.fleet_svd(draw(2, 5, 7).double())
        return [theta, coefficients, mean, square, sigma, U * sigma[:, None] @ Vh]

    def _check_descent(self, backend: Backend, network: nets.Network, draw: _Numbers) -> None:
        native = backend.network(network)
        plan = draw.plan(backend, self.storage, [Slot("theta", (network.size,))])
        base, rates, loss = draw(network.size) / 3, draw(2).abs(), Loss("squared")
        x, y = draw(2, 35, 4, network.layers[0].inputs), draw(2, 35, 4, 2)
        one_step = LoopSettings(1, 0, 0, 0, 0, 1e6, 0, 0, 0)
        job = Job(loss, base, "subgd", one_step, [x], [y], [], [], rates, rates.long(), None)
        results = native.fleet_descent(job, plan, lambda _: None)

        base, rates, x, y, V, w = (
            part.cpu().double() for part in (base, rates, x, y, draw.basis.dense(), draw.weights)
        )
        theta = base.repeat(2, 1).requires_grad_()
        (2 * loss(ops.fleet_forward(network, theta, x, None), y)).backward()
        assert theta.grad is not None
        change, coefficients = ops.fleet_subgd_step(V, w, rates, theta.grad)
        _expect("fleet_descent", results[:2], [base + change, coefficients])


def products(backend: Backend, device: torch.device) -> None:
    def run(backend: Backend, draw: _Numbers) -> list[Tensor]:
        results, mixing = [], draw(40, _RANK).double()
        for dtype in (torch.float32, *HALF_TYPES):
            block, sums = Differences(draw(40, 304).to(dtype), draw(304)), draw(40, 40).double()
            backend.gram(block, sums)
            results += [sums, *backend.combine(block, mixing), *backend.sketch(block, mixing)]
        ragged = Differences(draw(40, 75))  # for which a GPU compiler makes other code
        return [*results, *backend.sketch(ragged, mixing)]

    _as_reference("a pass of the decomposition", run, backend, device)
