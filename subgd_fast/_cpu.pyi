from collections.abc import Callable, Sequence

from torch import Tensor

THREADED: bool

def instruction_sets() -> dict[str, bool]: ...
def use_exchange_api(enabled: bool, /) -> None: ...
def fleet_adam_step(
    isa: str,
    rates: Tensor,
    grads: Tensor,
    theta: Tensor,
    mean: Tensor,
    square: Tensor,
    count: int,
    beta1: float,
    beta2: float,
    eps: float,
    threads: int,
    /,
) -> None: ...
def gram(isa: str, values: Tensor, base: Tensor | None, sums: Tensor, threads: int, /) -> None: ...
def fold(
    isa: str,
    rows: Tensor,
    rotation: Tensor,
    values: Tensor,
    base: Tensor | None,
    total: Tensor,
    cross: Tensor,
    threads: int,
    /,
) -> None: ...
def sketch(
    isa: str,
    values: Tensor,
    base: Tensor | None,
    Q: Tensor,
    product: Tensor,
    squares: Tensor,
    threads: int,
    /,
) -> None: ...
def combine(
    isa: str,
    values: Tensor,
    base: Tensor | None,
    mixing: Tensor,
    rows: Tensor,
    mean: Tensor,
    threads: int,
    /,
) -> None: ...

_Spectra = tuple[Tensor, Tensor, Tensor]

def fleet_spectra(isa: str, spectra: _Spectra, threads: int, /) -> None: ...
def fleet_ridge(
    isa: str,
    spectra: _Spectra,
    y: Tensor,
    center: Tensor,
    ridges: Tensor,
    x: Tensor,
    Jx: Tensor,
    threads: int,
    /,
) -> None: ...
def fleet_evidence(
    isa: str,
    spectra: _Spectra,
    y: Tensor,
    center: Tensor,
    variances: Tensor,
    logs: Tensor,
    threads: int,
    /,
) -> None: ...
def thin_product(isa: str, X: Tensor, B: Tensor, product: Tensor, threads: int, /) -> None: ...

_Tensors = list[Tensor | None]

class Plan:
    def __init__(
        self,
        isa: str,
        values: Tensor,
        scales: Tensor | None,
        unit: float,
        weights: list[float],
        slots: Sequence[tuple[str, Sequence[int], int]],
        /,
    ) -> None: ...
    def project(self, tensors: _Tensors, out: Tensor, threads: int, /) -> None: ...
    def back_project(
        self, steps: Tensor, params: _Tensors, residuals: _Tensors, threads: int, /
    ) -> None: ...
    def subgd_step(
        self, params: list[Tensor], residuals: _Tensors, groups: list, threads: int, /
    ) -> bool: ...
    def subadam_step(
        self, params: list[Tensor], residuals: _Tensors, groups: list, threads: int, /
    ) -> bool: ...
    def fleet_subgd_step(
        self, rates: Tensor, grads: Tensor, theta: Tensor, coefficients: Tensor, threads: int, /
    ) -> None: ...

class NetworkPlan:
    def __init__(self, isa: str, layers: list[dict], size: int, frozen: Tensor, /) -> None: ...
    def fleet_forward(
        self,
        theta: Tensor,
        inputs: list[Tensor],
        outputs: list[Tensor],
        keys: Tensor | None,
        threads: int,
        /,
    ) -> None: ...
    def fleet_backward(
        self,
        theta: Tensor,
        inputs: list[Tensor],
        deltas: list[Tensor],
        keys: Tensor | None,
        gradients: Tensor,
        threads: int,
        /,
    ) -> None: ...
    def fleet_loss(
        self,
        loss: dict,
        theta: Tensor,
        inputs: list[Tensor],
        targets: list[Tensor],
        keys: Tensor | None,
        losses: Tensor,
        gradients: Tensor | None,
        threads: int,
        /,
    ) -> None: ...
    def fleet_hessian_products(
        self,
        loss: dict,
        theta: Tensor,
        inputs: list[Tensor],
        targets: list[Tensor],
        vectors: Tensor,
        products: Tensor,
        threads: int,
        /,
    ) -> bool: ...
    def fleet_gauss_newton(
        self, job: dict, report: Callable[[int], object], threads: int, /
    ) -> None: ...
    def fleet_indexed_outputs(
        self, operands: tuple[Tensor, ...], out: Tensor, threads: int, /
    ) -> None: ...
    def fleet_jacobians(
        self, operands: tuple[Tensor, ...], rows: Tensor, threads: int, /
    ) -> None: ...
    def fleet_descent(
        self, subspace: Plan | None, job: dict, report: Callable[[int], object], threads: int, /
    ) -> None: ...
