"""Fitting a linear head for each of many tasks, in closed form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..backends.selection import checked_device, select
from ..backends.self_checks import FleetSteps
from ..errors import InputError, check_choice, check_number
from ..precision import exactly
from ..tasks.form import Tasks
from ..tasks.ragged import Ragged
from ..tasks.reading import dtype_for, read_tasks
from ..tasks.task_set import TaskSet
from ..tasks.weights import along
from . import least_squares
from .bodies import calling_of, copy_of, device_of, head_dtype, split, wide, with_head
from .features import Body, TargetForm, check_width, target_form
from .head_models import HeadModels, head_models
from .learned import Representation


@torch.inference_mode(False)
@torch.no_grad()
def fit_heads(
    representation: Representation | nn.Module,
    supports: Tasks,
    ridge: float = 0.0,
    *,
    weights: Any = None,
    radius: float | None = None,
    prior: str = "zero",
    bias: bool | None = None,
    features: str | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> HeadModels:
    """For each support set, minimizes ‖y − φ(x) w − b‖² + ridge · ‖w‖² subject to ‖w‖ ≤ radius.

    The defaults give least squares. Where that has many solutions, as with fewer samples than
    features, it is the one of least norm. Each output is a problem of its own.

    Args:
        representation: from `learn_representation`, or any module φ that gives features. It runs
            in eval mode, and is not changed.
        supports: tasks as in `finetune`, with one tensor of floating-point targets.
        ridge: weighs against the sum of squared errors, as scikit-learn's alpha does.
        weights: as in `finetune`. They multiply the squared errors, as its sample_weight does.
        prior: from where ‖w‖ is measured. "zero"; "mean", the mean source head; or "sources",
            from that mean and in units of the source heads' covariance. Only "sources" shrinks b
            too, and its best ridge is near the variance of the noise.
        bias: whether to fit b. By default as the representation was trained, and True for a module.
        features: their name, if the body returns a mapping with several candidates.
        backend: is checked as elsewhere. On each of them this is torch's linear algebra in float64.
        device: where to compute and to keep the heads. By default the body's.
    """
    check_number("ridge", ridge)
    if radius is not None:
        check_number("radius", radius)
        if not radius:
            raise InputError("radius must be above 0. Pass None for no constraint.")
    check_choice("prior", prior, ("zero", "mean", "sources"))
    learned = representation if isinstance(representation, Representation) else None
    base: nn.Sequential | None = None
    if isinstance(representation, Representation):
        base = copy_of(representation._network, device)
        module, features = split(base)[0], features or getattr(base, "key", None)
    else:
        module = copy_of(representation, device).eval()
    tasks = read_tasks(supports, dtype_for(base or module), weights)
    where = tasks.tasks[0][0].device if device is None else checked_device(device)
    body = Body(module, device_of(base or module, where), features)
    bias = (learned is None or learned.biases is not None) if bias is None else bool(bias)
    tasks = body.admitting(tasks)
    example, y, calling = body.example(tasks)
    form = target_form(example, y, tasks.label(0))
    chosen = select(backend, body.device, wide(example.dtype), FleetSteps())
    if base is not None:
        _, head, scalar = split(base)
        check_width(example, head.in_features, tasks.label(0))
        same_call = calling in (None, calling_of(base))
        if (head.out_features, scalar, head.bias is not None) != (*form, bias) or not same_call:
            base = None  # the new heads are of another kind than the sources'

    moments = _prior(prior, learned, bias, body.device)
    problem = _Problem(chosen, float(ridge), radius, bias, *moments)
    solved = _solve_all(problem, body, tasks, example, form)
    heads, biases = solved[..., :-1].contiguous(), solved[..., -1].clone() if bias else None
    if base is None:
        zero = torch.zeros_like(solved[0])
        start = zero[:, :-1], zero[:, -1] if bias else None
        base = with_head(module, *start, form.scalar, head_dtype(example), calling)
    return head_models(
        base, heads, biases, tasks.names, "only the heads were fitted, in closed form"
    )


def _solve_all(
    problem: "_Problem", body: Body, tasks: TaskSet, example: Tensor, form: TargetForm
) -> Tensor:
    """A pass of the body at a time, so that memory stays bounded."""
    width = example.shape[-1]
    solved = example.new_empty((len(tasks), form.outputs, width + 1), dtype=wide(example.dtype))
    for features in body.features(tasks):
        some, values, ragged, (Y, *weights) = features
        check_width(values, width, tasks.label(some[0]))
        target_form(values, Y, tasks.label(some[0]), form)
        W = None
        for w in weights:  # one column, unless the outputs have weights of their own
            rows = Y if form.scalar or w.ndim == Y.ndim else Y[..., 0]
            W = along(w, rows).expand_as(rows).reshape(len(features.rows), -1)
        with exactly(body.device):
            found = problem.solve(features.rows, Y.reshape(-1, form.outputs), W, ragged)
        solved[some] = found.to(solved.dtype)
    if overflowed := (~solved.isfinite()).flatten(1).any(dim=1).nonzero().flatten().tolist():
        raise InputError(
            f"The head of {tasks.label(*overflowed)} is too large for {solved.dtype}. Scale the "
            "features and targets to about 1, or set ridge."
        )
    return solved


def _prior(
    name: str, learned: Representation | None, bias: bool, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """The mean [outputs, k + 1] of (w, b), and for each output a root of their covariance."""
    if name == "zero":
        return None, None
    if learned is None or (name == "sources" and len(learned.heads) < 2):
        raise InputError(
            f"prior={name!r} needs the heads of source tasks. Pass the result of "
            "learn_representation, or use prior='zero'."
        )
    if bias != (learned.biases is not None):
        raise InputError(f"With prior={name!r} the heads are like the sources'. Leave bias out.")
    biases = learned.heads[..., 0] * 0 if learned.biases is None else learned.biases
    sources = torch.cat([learned.heads, biases[..., None]], dim=2).to(device, torch.float64)
    mean = sources.mean(dim=0)
    if name == "mean":
        return mean, None
    deviations = (sources - mean).transpose(0, 1) / (len(sources) - 1) ** 0.5
    return mean, torch.linalg.qr(deviations).R


@dataclass(frozen=True)
class _Problem:
    backend: Backend
    ridge: float
    radius: float | None
    bias: bool
    mean: Tensor | None
    roots: Tensor | None  # [outputs, rank, k + 1]

    def solve(self, features: Tensor, Y: Tensor, W: Tensor | None, ragged: Ragged) -> Tensor:
        """[T, outputs, k + 1]: w, and then b. The weights W are [N, 1] or [N, outputs]."""
        Phi, Y, dtype = features.double(), Y.double(), features.dtype
        if self.mean is not None and len(self.mean) != Y.shape[1]:
            raise InputError(
                f"The targets have {Y.shape[1]} outputs, and the source heads {len(self.mean)}. "
                "Use prior='zero'."
            )
        if W is not None and W.shape[1] > 1:
            each = (slice(output, output + 1) for output in range(W.shape[1]))
            return torch.cat(
                [self._of(o).solve(features, Y[:, o], W[:, o], ragged) for o in each], 1
            )
        if self.mean is None:
            return self._with_free_bias(Phi, Y, W, ragged, dtype)
        extended = nn.functional.pad(Phi, (0, 1), value=1.0)
        Y = Y - extended @ self.mean.T
        if self.roots is None:
            return self.mean + self._with_free_bias(Phi, Y, W, ragged, dtype)
        changes, extended = [], _weighted(extended, W)
        for root, y in zip(self.roots, _weighted(Y, W).T, strict=True):
            mixed = extended @ root.T
            floor = self._floor(mixed, extended.abs() @ root.abs().T, dtype, ragged)
            changes.append(self._regress(mixed, y[:, None], floor, ragged) @ root)
        return self.mean + torch.cat(changes, dim=1)

    def _of(self, outputs: slice) -> "_Problem":
        mean, roots = (None if part is None else part[outputs] for part in (self.mean, self.roots))
        return replace(self, mean=mean, roots=roots)

    def _with_free_bias(
        self, Phi: Tensor, Y: Tensor, W: Tensor | None, ragged: Ragged, dtype: torch.dtype
    ) -> Tensor:
        sizes = _weighted(Phi, W)  # centering removes no rounding
        if not self.bias:
            w = self._regress(
                sizes, _weighted(Y, W), self._floor(sizes, sizes, dtype, ragged), ragged
            )
            return nn.functional.pad(w, (0, 1))
        mean_phi, mean_y = (
            ragged.means(X)
            if W is None
            else ragged.means(X * W) / ragged.means(W).clamp_min(1e-300)
            for X in (Phi, Y)
        )
        Phi, Y = (
            _weighted(Phi - ragged.spread(mean_phi), W),
            _weighted(Y - ragged.spread(mean_y), W),
        )
        w = self._regress(Phi, Y, self._floor(Phi, sizes, dtype, ragged), ragged)
        return torch.cat([w, mean_y[..., None] - w @ mean_phi[..., None]], dim=2)

    def _floor(self, Phi: Tensor, sizes: Tensor, dtype: torch.dtype, ragged: Ragged) -> Tensor:
        """[T, k]: how far Φ's columns may be off, if values of these sizes were held in `dtype`.

        Each column is judged by its own size, so that a large one does not hide the others.
        """
        k, columns = Phi.shape[1], ragged.per_task(lambda x: x.square().sum(dim=1), [sizes]).sqrt()
        stored, summed, solved = (torch.finfo(t).eps for t in (dtype, wide(dtype), torch.float64))
        # Independent errors in n × k entries have a spectral norm of (√n + √k) times their size.
        share = stored * (1 + (k / ragged.counts[:, None]).sqrt()) + 4 * summed * k**0.5
        least = 4 * solved * columns.norm(dim=1)
        if not self.ridge and self.radius is None:
            # Nothing else keeps a feature that training has shrunk away from a huge weight.
            least = least.maximum(4 * summed * ragged.per_task(torch.linalg.matrix_norm, [Phi]))
        return (share * columns).maximum(least[:, None])

    def _regress(self, Phi: Tensor, Y: Tensor, floor: Tensor, ragged: Ragged) -> Tensor:
        def regress(Phi: Tensor, Y: Tensor, floor: Tensor) -> Tensor:
            return least_squares.solve(self.backend, Phi, Y, floor, self.ridge, self.radius)

        return ragged.per_task(regress, [Phi, Y], [floor])


def _weighted(rows: Tensor, W: Tensor | None) -> Tensor:
    return rows if W is None else rows * W.sqrt()
