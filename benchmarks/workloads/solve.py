"""`solve` on sinusoids, against `tune` followed by `adapt`, and Gauss-Newton in torch.func."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

import subgd_fast as sg

from ..harness.race import OURS, Contender, Race, Setting
from .sinusoids import draw, pretrained, stacked

_Task = tuple[Tensor, Tensor]

_QUERIES = 100
_PEER_STEPS = range(1, 61)


def solve(setting: Setting, T: int, shots: int, r: int = 64, known: int = 256) -> Race:
    """The subspace comes from `known` tasks, and `tune` gets 100 episodes for every 256 of those.
    The error is the mean squared error on the queries. It may be 5% above tuned SubGD's."""
    model, deltas = finetuned(known)
    space = sg.Subspace.from_deltas(deltas, model, r)
    torch.manual_seed(shots)
    episodes = list(zip(*draw(100 * known // 256, shots, _QUERIES), strict=True))
    supports, queries = draw(T, shots, _QUERIES)
    inputs, targets = stacked(queries)
    solved = sg.solve(model, space, supports)
    contenders, bar = _against_tuning(model, space, episodes, supports, inputs, targets)
    steps, peer = int(solved.steps.sum()), _GaussNewton(model, space)
    assert solved.noise is not None
    fit = partial(peer.fit, *stacked(supports), solved.noise[:, 0])

    def predicted_from(z: Tensor) -> Tensor:
        return vmap(peer.outputs)(peer.weights(z), inputs)[..., None]

    enough = (k for k in _PEER_STEPS if mse_loss(predicted_from(fit(k)), targets) <= bar)
    fewest = next(enough, _PEER_STEPS[-1])
    contenders["torch.func"] = Contender(partial(fit, fewest), bar, predicted_from)
    # What no implementation avoids: each step's Jacobian in the weights, times the basis.
    needs = {"sgemm": 2 * steps * shots * space.size * r}
    return Race(contenders, targets, lambda found, true: float(mse_loss(found, true)), needs)


def _against_tuning(
    model: nn.Module,
    space: sg.Subspace,
    episodes: Sequence[tuple[_Task, _Task]],
    supports: Sequence[_Task],
    inputs: Tensor,
    targets: Tensor,
) -> tuple[dict[str, Contender], float]:
    """`solve` and tuned SubGD, and the error on the queries that a contender may have."""

    def tuned() -> sg.TaskModels:
        best = sg.tune(model, space, episodes, mse_loss, margin=1)
        return sg.adapt(model, space, supports, mse_loss, best.lr, best.steps, guard=False)

    def predicted(fleet: sg.TaskModels) -> Tensor:
        return torch.stack(fleet.predict(inputs))

    bar = 1.05 * float(mse_loss(predicted(tuned()), targets))
    return {
        OURS: Contender(partial(sg.solve, model, space, supports), bar, predicted),
        "tune + adapt": Contender(tuned, bar, predicted),
    }, bar


@cache
def finetuned(tasks: int) -> tuple[nn.Module, Tensor]:
    model = pretrained()
    return model, sg.finetune(model, draw(tasks, 1024)[0], mse_loss, 1200, 1e-3, 64).deltas


class _GaussNewton:
    """Levenberg-Marquardt on the same posterior. It is told the noise that `solve` estimated, and
    gets the fewest steps that reach the same bar on the queries."""

    def __init__(self, model: nn.Module, space: sg.Subspace) -> None:
        self._model, self._named = model, dict(model.named_parameters())
        self._base = parameters_to_vector(self._named.values()).detach()
        self._prior = space.basis() * space.eigenvalues.sqrt().float()

    def weights(self, z: Tensor) -> Tensor:
        return torch.addmm(self._base, z, self._prior.T)

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        pieces = theta.split([param.numel() for param in self._named.values()])
        pairs = zip(self._named.items(), pieces, strict=True)
        params = {name: piece.view_as(param) for (name, param), piece in pairs}
        return functional_call(self._model, params, (x,))[..., 0]

    def fit(self, x: Tensor, y: Tensor, noise: Tensor, steps: int) -> Tensor:
        def residuals_at(z: Tensor) -> tuple[Tensor, Tensor]:
            residuals = (y[..., 0] - vmap(self.outputs)(self.weights(z), x)) / noise[:, None]
            return residuals, residuals.square().sum(dim=1) + z.square().sum(dim=1)

        jacobians = vmap(vmap(jacrev(self.outputs), in_dims=(None, 0)))
        z, damping = x.new_zeros((len(x), self._prior.shape[1])), torch.ones(len(x), 1)
        residuals, energy = residuals_at(z)
        for _ in range(steps):
            J = (jacobians(self.weights(z), x) @ self._prior / noise[:, None, None]).double()
            # The minimum of ‖residuals − J δ‖² + ‖z + δ‖² + damping ‖δ‖², in the samples' space.
            pull, ridge = (-z / (1 + damping)).double()[..., None], 1 + damping[..., None]
            system = J @ J.mT + ridge * torch.eye(J.shape[1])
            change = pull + J.mT @ torch.linalg.solve(system, residuals[..., None] - J @ pull)
            trial = z + change[..., 0].float()
            new_residuals, new_energy = residuals_at(trial)
            better = (new_energy < energy)[:, None]
            z, residuals = trial.where(better, z), new_residuals.where(better, residuals)
            energy, damping = energy.fmin(new_energy), damping * torch.where(better, 0.3, 10.0)
        return z


class _Discharge(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 20, batch_first=True), nn.Linear(20, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


def solve_lstm(setting: Setting, T: int, length: int = 365, r: int = 32, known: int = 64) -> Race:
    """One sequence to a task, observed at every step. A task is a leaky store with its own time
    constant and gains. `tune` gets a third as many episodes as there are `known` tasks."""
    lags = torch.arange(length)[:, None] - torch.arange(length)

    def task(sequences: int) -> tuple[Tensor, Tensor]:
        x, keep = torch.randn(sequences, length, 4), 0.7 + 0.25 * torch.rand(())
        inflow = (x @ (0.5 + 0.3 * torch.randn(4, 1))).tanh()
        y = (1 - keep**2).sqrt() * torch.tril(keep ** lags.clamp_min(0)) @ inflow
        return x, y + 0.05 * torch.randn_like(y)

    def episodes(count: int) -> list[tuple[_Task, _Task]]:
        return [((x[:1], y[:1]), (x[1:], y[1:])) for x, y in map(task, [3] * count)]

    sources = [task(16) for _ in range(known)]
    pooled = [tuple(map(torch.cat, zip(*sources, strict=True)))]
    model = sg.finetune(_Discharge(), pooled, mse_loss, 4 * known, 1e-2, 32).model(0)
    space = sg.learn_subspace(model, sources, mse_loss, 2 * known, rank=r, lr=3e-3)
    tuning, (supports, queries) = episodes(known // 3), zip(*episodes(T), strict=True)
    inputs, targets = stacked(queries)
    contenders, _ = _against_tuning(model, space, tuning, supports, inputs, targets)
    steps = int(sg.solve(model, space, supports).steps.sum())
    needs = {"sgemm": 4 * steps * length * space.size * r}
    return Race(contenders, targets, lambda found, true: float(mse_loss(found, true)), needs)
