"""The ops as pure functions of flat tensors, in whatever precision they are given.

V [n, r] is the basis, w [r] its weights, g [n] a gradient, and c [r] the coefficients: the steps
so far, so that θ = θ₀ + V c. The optimizer steps return the change Δc, for `back_project` to apply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .losses import Loss
from .networks import Network
from .spectra import Spectra

Rate = float | Tensor

# An eigenvalue of a float64 Gram matrix below this share of the largest is rounding error.
_ROUNDING = 1e-14


def project(V: Tensor, g: Tensor) -> Tensor:
    return g @ V


def back_project(V: Tensor, c: Tensor) -> Tensor:
    return c @ V.T


def factored_project(left: Tensor, right: Tensor, G: Tensor) -> Tensor:
    """[R]: the inner product of G [m, k] with each term left[i]ᵀ right[i], of left [R, m] and right
    [R, k]."""
    return ((left @ G) * right).sum(dim=1)


def factored_back_project(left: Tensor, right: Tensor, amounts: Tensor) -> Tensor:
    """[m, k]: the sum of the terms, each times its entry of `amounts` [R]."""
    return (left.T * amounts) @ right


def subgd_step(
    p: Tensor,
    w: Tensor,
    lr: Rate,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    c: Tensor,
    velocity: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns Δc and the new velocity, given the projected gradient p = Vᵀg."""
    direction = p + weight_decay * c
    if momentum != 0:
        velocity = momentum * velocity + direction
        direction = direction + momentum * velocity if nesterov else velocity
    return -lr * w * direction, velocity


def subadam_step(
    p: Tensor,
    w: Tensor,
    lr: Rate,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    c: Tensor,
    mean: Tensor,
    square: Tensor,
    count: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns Δc, the new moments and the new count, given the projected gradient p = Vᵀg."""
    direction, mean, square = _adam(p, mean, square, count.double() + 1, beta1, beta2, eps)
    return -lr * (w * direction + weight_decay * c), mean, square, count + 1


def fleet_subgd_step(V: Tensor, w: Tensor, rates: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Δθ [T, n] and Δc [T, r], given T rates and the gradients [T, n]."""
    change = -rates[:, None] * w * project(V, grads)
    return back_project(V, change), change


def fleet_adam_step(
    rates: Tensor,
    grads: Tensor,
    mean: Tensor,
    square: Tensor,
    count: int | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns Δθ [T, n] and the new moments for step number `count`, given T rates."""
    direction, mean, square = _adam(grads, mean, square, count, beta1, beta2, eps)
    return -rates[:, None] * direction, mean, square


def fleet_forward(network: Network, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
    """Each of T tasks' outputs, at its own row of θ. Dropout needs `keys` [T]."""
    each = [None] * len(theta) if keys is None else list(keys)
    return torch.stack([network(*task) for task in zip(theta, inputs, each, strict=True)])


def fleet_backward(
    network: Network, theta: Tensor, inputs: Tensor, deltas: Tensor, keys: Tensor | None
) -> Tensor:
    """Backpropagates `deltas`, the losses' gradients with respect to the outputs, to θ."""
    pull_back = torch.func.vjp(lambda rows: fleet_forward(network, rows, inputs, keys), theta)[1]
    return pull_back(deltas)[0]


def fleet_loss(
    network: Network,
    loss: Loss,
    theta: Tensor,
    inputs: Tensor,
    targets: Tensor,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The tasks' losses [T], and their gradients [T, n]."""
    outputs = fleet_forward(network, theta, inputs, keys)
    deltas, losses = torch.func.vmap(torch.func.grad_and_value(loss))(outputs, targets)
    return losses, fleet_backward(network, theta, inputs, deltas, keys)


def fleet_hessian_products(
    network: Network, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, vectors: Tensor
) -> Tensor:
    """The Hessian of each task's loss in eval mode, times its row of `vectors` [T, n]."""

    def gradients(rows: Tensor) -> Tensor:
        return fleet_loss(network, loss, rows, inputs, targets, None)[1]

    products: Tensor = torch.func.vjp(gradients, theta)[1](vectors)[0]
    return products


def fleet_indexed_outputs(
    network: Network,
    base: Tensor,
    directions: Tensor,
    z: Tensor,
    inputs: Tensor,
    output_indices: Tensor,
) -> Tensor:
    """Returns each task's flattened outputs at its `output_indices` [T, m]. The network runs in
    eval mode, with the weights θ = base + directions · z."""
    outputs = fleet_forward(network, base + z @ directions.T, inputs, None)
    return outputs.flatten(1).gather(1, output_indices)


def fleet_jacobians(
    network: Network,
    base: Tensor,
    directions: Tensor,
    z: Tensor,
    inputs: Tensor,
    output_indices: Tensor,
) -> Tensor:
    """[T, m, r]: the derivatives of `fleet_indexed_outputs` with respect to each task's z."""

    def moved(step: Tensor) -> Tensor:
        return fleet_indexed_outputs(network, base, directions, z + step, inputs, output_indices)

    return torch.func.jacfwd(moved)(torch.zeros_like(z[0]))


def fleet_svd(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U [T, m, k], σ [T, k] and Vᵀ [T, k, r], with k = min(m, r) and each A = U diag(σ) Vᵀ."""
    return torch.linalg.svd(A, full_matrices=False)


def fleet_spectra(J: Tensor, eigh: Callable[..., Any] = torch.linalg.eigh) -> Spectra:
    """Decomposes the smaller of J Jᵀ and Jᵀ J into eigenpairs, for each task of J [T, m, r]."""
    products = J @ J.mT if _is_wide(J) else J.mT @ J
    finite = products.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True).isfinite()
    s, vectors = eigh(products.where(finite[..., None], 0))
    return Spectra(J, s.where(s > _ROUNDING * s[:, -1:], 0).where(finite, torch.nan), vectors.mT)


def fleet_ridge(
    spectra: Spectra, y: Tensor, center: Tensor, ridges: Tensor
) -> tuple[Tensor, Tensor]:
    """Each task's x that minimizes ‖y − J x‖² + ridge · ‖x − center‖², and J x."""
    J, s, vectors = spectra
    along = _along(spectra, y - _times(J, center)) / (s + ridges[:, None])
    solved = _times(vectors.mT, along.where(s > 0, 0))
    x = center + (_times(J.mT, solved) if _is_wide(J) else solved)
    return x, _times(J, x)


def fleet_evidence(spectra: Spectra, y: Tensor, center: Tensor, variances: Tensor) -> Tensor:
    """[T, G]: log N(y; J · center, J Jᵀ + v I) + m/2 · log(2π v), for each of the `variances` v."""
    J, s, _ = spectra
    left = y - _times(J, center)
    inside, outside = _along(spectra, left) ** 2, torch.zeros_like(s[:, :1])
    if not _is_wide(J):
        inside = (inside / s).where(s > 0, 0)
        outside = ((left**2).sum(dim=1) - inside.sum(dim=1)).clamp_min(0)[:, None]
    precisions = (s[:, None] + variances[:, None]).reciprocal_()
    squares = _times(precisions, inside) + outside / variances
    return (precisions.mul_(variances[:, None]).log_().sum(dim=2) - squares) / 2


def thin_product(X: Tensor, B: Tensor) -> Tensor:
    """X B, where B has few columns."""
    return X @ B


def gram(D: Tensor) -> Tensor:
    """Returns D Dᵀ for differences D [T, m]. The results for blocks of columns add up to that for
    the whole."""
    return D @ D.T


def combine(D: Tensor, mixing: Tensor) -> tuple[Tensor, Tensor]:
    """Combinations [m, r] of the differences D [T, m], and their mean [m]."""
    return D.T @ mixing, D.mean(dim=0)


def sketch(D: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """D Dᵀ Q for Q [T, k], and each difference's squared length. Both add up over columns."""
    return D @ (D.T @ Q), torch.linalg.vector_norm(D, dim=1) ** 2


def fold(B: Tensor, U: Tensor, D: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One step of the incremental SVD: the new rows S = [UᵀB; D], S Dᵀ, and the sum of D's rows."""
    S = torch.cat([U.T @ B, D])
    return S, S @ D.T, D.sum(dim=0)


def _adam(
    g: Tensor, m: Tensor, v: Tensor, t: int | Tensor, beta1: float, beta2: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    return m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps), m, v


def _times(A: Tensor, x: Tensor) -> Tensor:
    """Multiplies each matrix of A by the matching row of x."""
    return torch.bmm(x.unsqueeze(1), A.mT).squeeze(1)


def _is_wide(J: Tensor) -> bool:
    return J.shape[1] <= J.shape[2]


def _along(spectra: Spectra, y: Tensor) -> Tensor:
    """With J = U · diag(√s) · Wᵀ, returns Uᵀ y if J is wide, and diag(√s) · Uᵀ y if it is tall."""
    return _times(spectra.vectors, y if _is_wide(spectra.J) else _times(spectra.J.mT, y))
