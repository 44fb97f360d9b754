"""A linear body φ(x) = Bᵀx, by a spectral start and then alternating least squares.

Each round solves for all heads exactly, and takes one step of preconditioned conjugate gradients
on B's own least-squares problem. A round reads the inputs twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends.interface import LeastSquaresOps
from ..errors import InputError, warn
from ..progress import progress_bar
from ..tasks.ragged import Ragged
from ..tasks.task_set import TaskSet
from .joint import Settings, Trained
from .least_squares import SAFE_RIDGE, by_cholesky
from .linear_inputs import LinearInputs, Whitening

_POWER_ITERATIONS = 4
_SPARE_DIRECTIONS = 6
# If the quick whitening has not sufficed after so many rounds, the thorough one is worth its cost.
_PATIENCE = 15
_ROUNDS_BETWEEN_CHANGES = 8  # of features, which would otherwise drift towards each other


class _Point(NamedTuple):
    B: Tensor  # [d, k]
    Z: Tensor  # X B, [N, k]
    W: Tensor  # the best heads for it, [T, outputs, k]
    R: Tensor  # the residuals, [N, outputs]
    loss: float


class _Problem:
    """The mean over tasks of the mean of (y − x B w − b)², plus λ (‖B‖² + ‖W‖²).

    Centering Z and Y within each task takes the biases out. The residuals then sum to zero, so
    X need not be centered.
    """

    def __init__(self, X: LinearInputs, Y: Tensor, decay: float, bias: bool) -> None:
        self.X, self.ragged, self.decay, self.bias = X, X.ragged, decay, bias
        self.Y = self.centered(Y)
        self.head_count = len(self.ragged) * Y.shape[1]

    def centered(self, rows: Tensor) -> Tensor:
        return self.ragged.centered(rows) if self.bias else rows

    def regress(self, Z: Tensor, Y: Tensor) -> tuple[Tensor, Tensor]:
        """Each task's best heads, and what they leave of Y."""

        # The ridge has a floor by all tasks' features, or one whose own are mere rounding errors
        # would get a huge head.
        least = SAFE_RIDGE * float(torch.linalg.vector_norm(Z)) ** 2 / len(Z) + 1e-300
        ridges = (self.decay * self.head_count + least) * self.ragged.counts.double()
        W = self.ragged.per_task(by_cholesky, [Z, Y], [ridges])
        return W, Y - self.ragged.times(Z, W)

    def point(self, B: Tensor, Z: Tensor) -> _Point:
        W, R = self.regress(Z, self.Y)
        penalty = self.decay * (B.square().sum() + W.square().sum())
        return _Point(B, Z, W, R, float(self.ragged.mean(R**2) + penalty))

    def downhill(self, at: _Point) -> Tensor:
        """Minus half the gradient in B."""
        correlations = self.X.correlations(at.R).flatten(0, 1)
        G = (at.W.flatten(0, 1).T.to(correlations) @ correlations).T.double()
        return G / self.head_count - self.decay * at.B

    def preconditioned(self, G: Tensor, at: _Point, white: Whitening) -> Tensor:
        """If all tasks' inputs were alike, the Hessian would be cov(x) ⊗ mean(w wᵀ) + λ."""
        W = at.W.flatten(0, 1)
        energies, axes = torch.linalg.eigh(W.T @ W / len(W))
        energies = energies.clamp_min(1e-8 * energies[-1] + 1e-300)
        curvatures = white.variances[:, None] * energies
        if self.decay:
            curvatures += self.decay * white.squared_lengths()[:, None]
        return white.weights_from(white.gradient_into(G @ axes) / curvatures) @ axes.T

    def moved(self, at: _Point, P: Tensor, slope: Tensor) -> _Point:
        """Along P, to about the lowest loss."""
        XP = self.centered(self.X.times(P))
        change = self.ragged.times(XP, at.W)
        # First the longer step that counts on the heads to follow. The one that holds them fixed
        # cannot raise the loss.
        for felt in (self.regress(at.Z, change)[1], change):
            curvature = self.ragged.mean(change * felt) + self.decay * P.square().sum()
            step = float(slope / curvature)
            there = self.point(at.B + step * P, torch.add(at.Z, XP, alpha=step))
            if there.loss < at.loss:
                return there
        return at


def _spectral_start(problem: _Problem, k: int, white: Whitening, seed: int) -> Tensor:
    """In white inputs, Xₜᵀyₜ / nₜ estimates B wₜ. B starts as their top k singular vectors."""
    deviations = white.variances.sqrt()[:, None]
    correlations = problem.X.correlations(problem.Y).flatten(0, 1)
    if not (M := correlations.double()).sum().isfinite():
        raise InputError("The products of inputs and targets overflow. Scale them to about 1.")

    def seen_by_heads(Q: Tensor) -> Tensor:
        """Whitening the few directions is cheaper than whitening the heads' correlations."""
        return M @ white.weights_from(Q / deviations)

    generator = torch.Generator().manual_seed(seed)
    spare = min(k + _SPARE_DIRECTIONS, M.shape[1])
    Q = torch.randn(M.shape[1], spare, generator=generator, device="cpu").to(M)
    for _ in range(_POWER_ITERATIONS):
        Q = torch.linalg.qr(white.gradient_into((seen_by_heads(Q).T @ M).T) / deviations).Q
    seen = seen_by_heads(Q)
    return white.weights_from(
        Q @ torch.linalg.eigh(seen.T @ seen).eigenvectors[:, -k:] / deviations
    )


def _root(gram: Tensor) -> Tensor:
    """R with RᵀR = gram, kept invertible."""
    energies, axes = torch.linalg.eigh(gram)
    return (axes * energies.clamp_min(1e-12 * energies[-1] + 1e-150).sqrt()).T


def _change_of_features(problem: _Problem, at: _Point, white: Whitening) -> Tensor:
    """A such that the features Z A are white, with the strongest first. Heads W A⁻ᵀ undo it.

    With weight decay, B A and those heads get equal Gram matrices instead. That has the least
    penalty, and the alternating steps would reach it only slowly.
    """
    W = at.W.flatten(0, 1)
    if problem.decay:
        R = _root(at.B.T @ at.B)
    else:  # a feature that is zero on these inputs must not be blown up
        B = at.B / white.scales[:, None]
        R = _root(at.Z.T @ at.Z / len(at.Z) + 1e-6 * B.T @ B)
    U, sigma, _ = torch.linalg.svd(R @ _root(W.T @ W).T)
    return torch.linalg.solve(R, U * sigma.sqrt() if problem.decay else U)


def _minimize(
    problem: _Problem, k: int, s: Settings, tolerance: float
) -> tuple[_Point, list[float]]:
    white = problem.X.whitening(s.bias, s.weight_decay)
    B = _spectral_start(problem, k, white, s.seed)
    at = problem.point(B, problem.centered(problem.X.times(B)))
    rounding = (4 * torch.finfo(problem.X.dtype).eps) ** 2 * float(
        problem.ragged.mean(problem.Y**2)
    )
    losses, P, last_G, last_size = [at.loss], torch.zeros_like(B), torch.zeros_like(B), torch.inf
    with progress_bar("learning the representation", s.steps, " rounds", s.progress) as bar:
        for step in range(s.steps):
            if at.loss <= rounding or not at.W.any():
                break
            if step == _PATIENCE and white.axes is None:
                white = problem.X.whitening(s.bias, s.weight_decay, thorough=True)
                last_size = torch.inf
            if s.weight_decay or step % _ROUNDS_BETWEEN_CHANGES == _ROUNDS_BETWEEN_CHANGES - 1:
                A = _change_of_features(problem, at, white)
                at, P = problem.point(at.B @ A, at.Z @ A), P @ A
                last_G = torch.linalg.solve(A, last_G.T).T
            G = problem.downhill(at)
            H = problem.preconditioned(G, at, white)
            P = H + max(float((H * (G - last_G)).sum()) / last_size, 0) * P  # Polak and Ribière
            if (P * G).sum() <= 0:
                P = H
            last_G, last_size = G, float((H * G).sum())
            if not last_size > 0:
                break
            at = problem.moved(at, P, (P * G).sum())
            losses.append(at.loss)
            bar.update()
            if losses[-2] - at.loss <= tolerance * at.loss:
                break
        else:
            if s.steps:
                warn(
                    f"The loss was still falling after {s.steps} rounds of alternating least "
                    "squares. Raise steps or tolerance, or add weight_decay."
                )
    A = _change_of_features(problem, at, white)
    return at._replace(B=at.B @ A, Z=at.Z @ A, W=at.W @ torch.linalg.inv(A).T), losses


@torch.no_grad()
def train_linear(
    layer: nn.Linear,
    task_set: TaskSet,
    outputs: int,
    ops: LeastSquaresOps,
    s: Settings,
    tolerance: float,
) -> tuple[Trained, Tensor]:
    """Changes `layer`. Also returns the features' moments, which saves a pass."""
    device, d, tasks = layer.weight.device, layer.in_features, task_set.in_memory().tasks
    inputs = [x if x.ndim == 2 else x.reshape(-1, d) for x, _ in tasks]
    inputs = [x.to(device, layer.weight.dtype).resolve_neg() for x in inputs]
    # The heads' biases can do all that the layer's can. Without them, it is one more input.
    learns_offset = layer.bias is not None and not s.bias
    if learns_offset:
        inputs = [nn.functional.pad(x, (0, 1), value=1.0) for x in inputs]
    ragged = Ragged([x.shape[0] for x in inputs], device)
    Y = torch.cat([y.reshape(-1, outputs).to(device) for _, y in tasks]).double()
    problem = _Problem(LinearInputs(inputs, ragged, ops), Y, s.weight_decay, s.bias)
    k = min(layer.out_features, problem.X.width)
    if not s.weight_decay and k < problem.X.width and max(ragged.lengths) <= k + s.bias:
        warn(
            f"No task has more samples than a head has weights ({k + s.bias}), so any body fits "
            "them all, and this one is only the spectral start. Set weight_decay."
        )

    (B, Z, W, _, _), losses = _minimize(problem, k, s, tolerance)
    biases = None
    if s.bias:
        mean_inputs = problem.X.correlations(torch.ones_like(Y[:, :1])).double()
        biases = (ragged.means(Y) - (W * (mean_inputs @ B)).sum(dim=2)).to(layer.weight)
    moments = (Z / ragged.spread(ragged.counts)[:, None]).T @ Z / len(ragged)

    spare = layer.out_features - k  # features beyond the number of inputs stay zero
    B, W = (nn.functional.pad(part, (0, spare)) for part in (B, W))
    layer.weight.copy_(B[:d].T)
    if layer.bias is not None:
        layer.bias.copy_(B[d]) if learns_offset else layer.bias.zero_()
    trained = Trained(W.to(layer.weight), biases, torch.tensor(losses, device="cpu"))
    return trained, nn.functional.pad(moments, (0, spare, 0, spare))
