"""Fitting a linear head for each of many tasks, in closed form."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..backends.selection import checked_device, select
from ..errors import InputError, check_choice, check_number, some_of
from ..fleet.tasks import Task, check_tasks
from . import least_squares
from .bodies import (
    TargetForm,
    copy_of,
    device_of,
    features_of,
    head_dtype,
    split,
    target_form,
    wide,
    with_head,
)
from .head_models import HeadModels, check_width
from .learned import Representation
from .ragged import Ragged


@torch.inference_mode(False)
@torch.no_grad()
def fit_heads(
    representation: Representation | nn.Module,
    supports: Iterable[Task],
    ridge: float = 0.0,
    *,
    radius: float | None = None,
    prior: str = "zero",
    bias: bool | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
) -> HeadModels:
    """For each support set, minimizes ‖y − φ(x) w − b‖² + ridge · ‖w‖² subject to ‖w‖ ≤ radius.

    The defaults give least squares. Where that has many solutions, as with fewer samples than
    features, it is the one of least norm. Each output is a problem of its own.

    Args:
        representation: from `learn_representation`, or any module φ that gives features. It runs
            in eval mode, and is not changed.
        supports: pairs (inputs, targets) of any lengths, with floating-point targets.
        ridge: weighs against the sum of squared errors, as scikit-learn's alpha does.
        prior: from where ‖w‖ is measured. "zero"; "mean", the mean source head; or "sources",
            from that mean and in units of the source heads' covariance. Only "sources" shrinks b
            too, and its best ridge is near the variance of the noise.
        bias: whether to fit b. By default as the representation was trained, and True for a module.
        backend: is checked as elsewhere. On each of them this is torch's linear algebra in float64.
        device: where to compute and to keep the heads. By default the body's.
    """
    check_number("ridge", ridge)
    if radius is not None:
        check_number("radius", radius)
        if not radius:
            raise InputError("radius must be above 0. Pass None for no constraint.")
    check_choice("prior", prior, ("zero", "mean", "sources"))
    tasks = check_tasks(supports)
    (x, y), base = tasks[0], None
    if isinstance(representation, Representation):
        learned, base = representation, representation.source_models.base
        base = base if device is None else copy_of(base, device)
        body, where = split(base)[0], device_of(base, x.device)
    else:
        learned, body = None, copy_of(representation, device).eval()
        where = device_of(body, x.device if device is None else checked_device(device))
    bias = (learned is None or learned.biases is not None) if bias is None else bool(bias)
    example = next(features_of(body, [x], where)).values
    form = target_form(example, y, 0)
    select(backend, where, wide(example.dtype))
    if base is not None:
        _, head, scalar = split(base)
        check_width(example, head.in_features, 0)
        if (head.out_features, scalar, head.bias is not None) != (*form, bias):
            base = None  # the new heads are of another kind than the sources'

    problem = _Problem(float(ridge), radius, bias, *_prior(prior, learned, bias, where))
    solved = _solve_all(problem, body, tasks, example, form)
    heads, biases = solved[..., :-1].contiguous(), solved[..., -1].clone() if bias else None
    if base is None:
        zero = torch.zeros_like(solved[0])
        start = zero[:, :-1], zero[:, -1] if bias else None
        base = with_head(body, *start, form.scalar, head_dtype(example))
    return HeadModels(base, heads, biases, "only the heads were fitted, in closed form")


def _solve_all(
    problem: "_Problem", body: nn.Module, tasks: list[Task], example: Tensor, form: TargetForm
) -> Tensor:
    """A pass of the body at a time, so that memory stays bounded."""
    device, width = example.device, example.shape[-1]
    solved = example.new_empty((len(tasks), form.outputs, width + 1), dtype=wide(example.dtype))
    for features in features_of(body, [x for x, _ in tasks], device):
        some, values, ragged = features
        check_width(values, width, some[0])
        ys = [tasks[task][1] for task in some]
        kinds = {(y.shape, y.dtype, y.device): task for y, task in zip(ys, some, strict=True)}
        for task in kinds.values():
            target_form(values, tasks[task][1], task, form)
        Y = torch.cat(ys if len(kinds) == 1 else [y.to(device) for y in ys]).to(device)
        with torch.autocast(device.type, enabled=False):
            found = problem.solve(features.rows, Y.reshape(-1, form.outputs), ragged)
        solved[some] = found.to(solved.dtype)
    if overflowed := (~solved.isfinite()).flatten(1).any(dim=1).nonzero().flatten().tolist():
        raise InputError(
            f"The head of task {some_of(overflowed)} is too large for {solved.dtype}. Scale the "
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
    ridge: float
    radius: float | None
    bias: bool
    mean: Tensor | None
    roots: Tensor | None  # [outputs, rank, k + 1]

    def solve(self, features: Tensor, Y: Tensor, ragged: Ragged) -> Tensor:
        """[T, outputs, k + 1]: w, and then b."""
        Phi, Y, dtype = features.double(), Y.double(), features.dtype
        if self.mean is None:
            return self._with_free_bias(Phi, Y, ragged, dtype)
        if len(self.mean) != Y.shape[1]:
            raise InputError(
                f"The targets have {Y.shape[1]} outputs, and the source heads {len(self.mean)}. "
                "Use prior='zero'."
            )
        extended = nn.functional.pad(Phi, (0, 1), value=1.0)
        Y = Y - extended @ self.mean.T
        if self.roots is None:
            return self.mean + self._with_free_bias(Phi, Y, ragged, dtype)
        changes = []
        for root, y in zip(self.roots, Y.T, strict=True):
            mixed = extended @ root.T
            floor = self._floor(mixed, extended.abs() @ root.abs().T, dtype, ragged)
            changes.append(self._regress(mixed, y[:, None], floor, ragged) @ root)
        return self.mean + torch.cat(changes, dim=1)

    def _with_free_bias(self, Phi: Tensor, Y: Tensor, ragged: Ragged, dtype: torch.dtype) -> Tensor:
        if not self.bias:
            w = self._regress(Phi, Y, self._floor(Phi, Phi, dtype, ragged), ragged)
            return nn.functional.pad(w, (0, 1))
        centered = ragged.centered(Phi)
        floor = self._floor(centered, Phi, dtype, ragged)  # centering removes no rounding
        w = self._regress(centered, ragged.centered(Y), floor, ragged)
        b = ragged.means(Y)[..., None] - w @ ragged.means(Phi)[..., None]
        return torch.cat([w, b], dim=2)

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
            return least_squares.solve(Phi, Y, floor, self.ridge, self.radius)

        return ragged.per_task(regress, [Phi, Y], [floor])
