"""Single ops of a back end, against eager torch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from subgd_fast.backends.basis import STORAGE_TYPES, Tiles
from subgd_fast.backends.interface import Backend, Differences, Slot
from subgd_fast.backends.selection import select
from subgd_fast.reference import ops

from ..harness.race import OURS, Contender, Race, Setting, relative_error

_Op = Callable[[], Sequence[Tensor]]  # gives what it wrote


def fleet_subgd_step(setting: Setting, T: int, n: int, r: int) -> Race:
    with setting.device:
        V, w, rates, g = torch.randn(n, r) / n**0.5, torch.rand(r), torch.rand(T), torch.randn(T, n)
        theta, theirs, coefficients = torch.zeros(T, n), torch.zeros(T, n), torch.zeros(T, r)
    plan = _backend(setting).plan(Tiles.from_dense(V), w, [Slot("theta", (n,))])
    scale = -rates[:, None] * w

    def ours() -> list[Tensor]:
        plan.fleet_subgd_step(rates, g, theta, coefficients)
        return [theta]

    needs = {"bandwidth": 3 * g.nbytes + 2 * V.nbytes, "sgemm": 4 * T * n * r}
    return _race(ours, lambda: [theirs.addmm_((g @ V).mul_(scale), V.T)], needs)


def fleet_adam_step(setting: Setting, T: int, n: int) -> Race:
    with setting.device:
        rates, g, theirs = torch.full((T,), 0.1), torch.randn(T, n), torch.zeros(T, n)
        theta, mean, square = (torch.zeros(T, n) for _ in range(3))
    backend, counts, theirs.grad = _backend(setting), itertools.count(1), g
    adam = torch.optim.Adam([theirs], 0.1, fused=True)

    def ours() -> list[Tensor]:
        backend.fleet_adam_step(rates, g, theta, mean, square, next(counts), 0.9, 0.999, 1e-8)
        return [theta]

    return _race(ours, lambda: adam.step() or [theirs], {"bandwidth": 7 * g.nbytes})


def fleet_svd(setting: Setting, T: int, m: int, k: int) -> Race:
    A, backend = torch.randn(T, m, k, dtype=torch.float64, device=setting.device), _backend(setting)

    def without_signs(U: Tensor, sigma: Tensor, Vh: Tensor) -> list[Tensor]:
        return [sigma, U @ Vh]

    contenders = {
        name: Contender(partial(op, A), 1e-9, lambda parts: without_signs(*parts))
        for name, op in ((OURS, backend.fleet_svd), ("eager", ops.fleet_svd))
    }
    needs = {"dgemm": 4 * T * m * k * min(m, k)}
    return Race(contenders, "eager", lambda a, b: max(map(relative_error, a, b)), needs)


def factored_project(setting: Setting, m: int, k: int, R: int, dtype: str = "float32") -> Race:
    """`dtype` is that of the factors and of the matrix."""
    left, right, G = _factors_and_matrix(setting, m, k, R, dtype)
    backend = _backend(setting)

    def eager() -> list[Tensor]:
        near, far, matrix = (left, right, G) if m >= k else (right, left, G.T)
        return [(near.float() @ matrix.float()).mul_(far).sum(dim=1)]

    needs = {"bandwidth": G.nbytes + left.nbytes + right.nbytes, "sgemm": 2 * R * m * k}
    return _race(lambda: [backend.factored_project(left, right, G)], eager, needs)


def factored_back_project(setting: Setting, m: int, k: int, R: int, dtype: str = "float32") -> Race:
    left, right, W = _factors_and_matrix(setting, m, k, R, dtype)
    backend, amounts = _backend(setting), torch.randn(R, device=setting.device) / R
    # Torch's quickest way to the same result is a float32 master copy, rounded after each step.
    theirs, master = W.clone(), W.to(torch.float32, copy=True)
    residual = None if W.dtype == torch.float32 else torch.zeros_like(master).view(-1)

    def eager() -> Tensor:
        master.addmm_((left * amounts[:, None]).T, right.float())
        if residual is not None:
            theirs.copy_(master)
        return master

    def unrounded(_: None) -> Tensor:
        return W if residual is None else W + residual.view(m, k)

    ours = partial(backend.factored_back_project, left, right, amounts, W, residual)
    contenders = {OURS: Contender(ours, 1e-5, unrounded), "eager": Contender(eager, 0.0)}
    moved = 2 * (W.nbytes + (0 if residual is None else residual.nbytes))
    needs = {"bandwidth": moved + left.nbytes + right.nbytes, "sgemm": 2 * R * m * k}
    return Race(contenders, "eager", relative_error, needs)


def gram(setting: Setting, T: int, n: int) -> Race:
    def op(backend: Backend, block: Differences) -> list[Tensor]:
        backend.gram(block, sums := block.values.new_zeros((T, T), dtype=torch.float64))
        return [sums]

    return _product(setting, op, T, n, {"bandwidth": 4 * T * n, "dgemm": T * T * n})


def combine(setting: Setting, T: int, n: int, r: int) -> Race:
    mixing = torch.randn(T, r, dtype=torch.float64, device=setting.device)
    needs = {"bandwidth": 4 * (T + r) * n, "dgemm": 2 * T * n * r}
    return _product(setting, lambda backend, block: backend.combine(block, mixing), T, n, needs)


def sketch(setting: Setting, T: int, n: int, r: int) -> Race:
    Q = torch.randn(T, r, device=setting.device)
    needs = {"bandwidth": 4 * T * n, "sgemm": 4 * T * n * r}
    return _product(setting, lambda backend, block: backend.sketch(block, Q), T, n, needs)


def fold(setting: Setting, T: int, n: int) -> Race:
    """Into a sketch of 2T rows. Each call works on a copy of them."""
    rows = torch.randn(2 * T, n, device=setting.device)
    U = torch.linalg.qr(rows[:, :T].double()).Q

    def op(backend: Backend, block: Differences) -> list[Tensor]:
        own, total = rows.clone(), U.new_zeros(n)
        return [backend.fold(own, U, block, total), own, total]

    return _product(setting, op, T, n, {"bandwidth": 36 * T * n, "sgemm": 8 * T * T * n})


def _backend(setting: Setting) -> Backend:
    return select(setting.backend, setting.device)


def _factors_and_matrix(setting: Setting, m: int, k: int, R: int, dtype: str) -> list[Tensor]:
    shapes = (R, m), (R, k), (m, k)
    return [torch.randn(s, device=setting.device).to(STORAGE_TYPES[dtype]) for s in shapes]


def _product(
    setting: Setting,
    op: Callable[[Backend, Differences], Sequence[Tensor]],
    T: int,
    n: int,
    needs: Mapping[str, float],
) -> Race:
    with setting.device:
        block = Differences(torch.randn(T, n), torch.randn(n))
    reference = select("reference", setting.device)
    return _race(partial(op, _backend(setting), block), partial(op, reference, block), needs)


def _race(ours: _Op, eager: _Op, needs: Mapping[str, float]) -> Race:
    contenders = {OURS: Contender(ours, 1e-4), "eager": Contender(eager, 0.0)}
    return Race(contenders, "eager", lambda a, b: max(map(relative_error, a, b)), needs)
