"""The two assumptions under which a representation transfers, as measurements."""

import torch
from torch import Tensor

from ..errors import InputError, check_count
from .head_models import HeadModels
from .learned import Representation

# A direction with less than this share of the strongest one's energy counts as absent.
_ABSENT = 1e-6


def head_diversity(sources: Representation | Tensor, rank: int | None = None) -> float:
    """k · σₖ(W)² / ‖W‖², where W's rows are the source heads.

    It is 1 if they use all k directions equally, and 0 if they leave one out. A representation's
    heads are measured in whitened features, so no invertible linear map of its features changes
    the result. Biases do not count.

    Args:
        sources: or heads [T, k] or [T, outputs, k], which are taken as they are.
        rank: asks for only so many directions, in place of k. Use it for a wide body.
    """
    W = _whitened(_heads(sources, "sources"), sources).flatten(0, 1)
    rank = W.shape[1] if rank is None else rank
    check_count("rank", rank, 1)
    if rank > W.shape[1]:
        raise InputError(f"rank={rank} is above the {W.shape[1]} features. Ask for at most that.")
    energies = torch.linalg.svdvals(W) ** 2
    if rank > len(energies) or not energies[0]:
        return 0.0
    return min(float(rank * energies[rank - 1] / energies.sum()), 1.0)


def head_coverage(sources: Representation | Tensor, targets: HeadModels | Tensor) -> Tensor:
    """For each target head w, the sources' mean of wᵀC⁻¹w over its own, and at most 1.

    C = WᵀW / T. The body's error reaches a target in proportion to wᵀC⁻¹w. So 1 is a target that
    is served as well as the typical source, 0.1 one that needs ten times the source data for
    that, and 0 one outside the span of the source heads.

    A head shows only what the body's features can express. A target that depends on other
    features shows in its error on held-out samples, not here.

    Args:
        targets: from `fit_heads` on this representation, or heads [T, k] or [T, outputs, k].
    """
    W, w = _heads(sources, "sources"), _heads(targets, "targets")
    if w.shape[2] != W.shape[2]:
        raise InputError(
            f"The source heads take {W.shape[2]} features, and the targets' {w.shape[2]}. Fit them "
            "on one representation."
        )
    W, w = _whitened(W, sources).flatten(0, 1), _whitened(w.to(W.device), sources)
    energies, directions = torch.linalg.eigh(W.T @ W / len(W))
    if not energies[-1]:
        return (w.flatten(1) == 0).all(dim=1).float()

    def leverage(heads: Tensor) -> Tensor:
        return ((heads @ directions) ** 2 / (energies + _ABSENT * energies[-1])).sum(dim=-1)

    return (leverage(W).mean() / leverage(w).mean(dim=1)).clamp_max(1).float()


def _heads(source: Representation | HeadModels | Tensor, name: str) -> Tensor:
    """[T, outputs, k], in float64."""
    heads = source.heads if isinstance(source, Representation | HeadModels) else source
    if not isinstance(heads, Tensor) or heads.ndim not in (2, 3) or not heads.numel():
        raise InputError(
            f"{name} must come from learn_representation or fit_heads, or be a tensor of heads "
            "[tasks, features] or [tasks, outputs, features]."
        )
    if not heads.isfinite().all():
        raise InputError(f"The heads of {name} are not finite (NaN or infinity). Drop those.")
    return heads.detach().double().reshape(len(heads), -1, heads.shape[-1])


def _whitened(heads: Tensor, sources: Representation | Tensor) -> Tensor:
    """So that a head's squared norm is the mean square of its outputs."""
    if not isinstance(sources, Representation) or sources.feature_moments is None:
        return heads
    variances, axes = torch.linalg.eigh(sources.feature_moments.double())
    return heads @ axes * variances.clamp_min(0).sqrt()
