"""The whole method: fine-tune, decompose, tune, adapt and predict."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.functional import mse_loss

from . import fleets
from .fleets import Gradients, Losses, Params, Training

Stacked = tuple[Tensor, Tensor]  # inputs and targets, [tasks, samples, ...]


class Outcome(NamedTuple):
    deltas: Tensor  # [tasks, n]
    basis: tuple[Tensor, Tensor]  # V and w
    lr: float
    steps: int
    losses: Tensor  # of each new task on its query


@dataclass
class Pipeline:
    finetuning: Training
    rank: int
    rates: list[float]
    max_steps: int
    tuning: tuple[Stacked, Stacked]  # supports and queries
    new: tuple[Stacked, Stacked]

    def vmapped(self, gradients: Gradients, losses: Losses) -> Outcome:
        """Each stage is one batch. In tuning, that is every episode at every rate."""
        model, deltas = self.finetuning.model, fleets.together(self.finetuning, gradients)
        squares, U = torch.linalg.eigh(deltas.double() @ deltas.double().T)
        top = slice(-self.rank, None)
        V = deltas.T @ (U[:, top] / squares[top].sqrt()).float()
        basis = V, (squares[top] / squares.sum()).float()

        supports, queries = ([x.repeat(len(self.rates), 1, 1) for x in p] for p in self.tuning)
        rates = torch.tensor(self.rates).repeat_interleave(len(self.tuning[0][0]))
        scores: list[Tensor] = []
        work = Training(model, supports[0], supports[1], self.max_steps, rates, None, basis)
        fleets.together(work, gradients, lambda params: scores.append(losses(params, *queries)))
        by_rate = torch.stack(scores, dim=1).view(len(self.rates), -1, self.max_steps).mean(dim=1)
        row, column = divmod(int(by_rate.nan_to_num(torch.inf).argmin()), self.max_steps)

        work = Training(model, *self.new[0], column + 1, self.rates[row], None, basis)
        found = self._query_losses(fleets.together(work, gradients))
        return Outcome(deltas, basis, self.rates[row], column + 1, found)

    def looped(self, whole: Outcome, part: int) -> Outcome:
        """Runs each stage one task after another, on the first 1/`part` of the tasks. The basis and
        the best setting need all tasks, so they come from `whole`."""
        model, (x, y) = self.finetuning.model, self.tuning[1]
        deltas = fleets.loop(self.finetuning, max(1, len(whole.deltas) // part))

        @torch.no_grad()
        def scores_finite(task: int, adapted: nn.Module) -> bool:
            return bool(mse_loss(adapted(x[task]), y[task]).isfinite())

        work = Training(model, *self.tuning[0], self.max_steps, 0.0, None, whole.basis)
        for rate in self.rates:
            fleets.loop(replace(work, lr=rate), max(1, len(x) // part), scores_finite)
        work = Training(model, *self.new[0], whole.steps, whole.lr, None, whole.basis)
        adapted = fleets.loop(work, max(1, len(whole.losses) // part))
        return whole._replace(deltas=deltas, losses=self._query_losses(adapted))

    def _query_losses(self, deltas: Tensor) -> Tensor:
        named = dict(self.finetuning.model.named_parameters())
        pieces = deltas.split([param.numel() for param in named.values()], dim=1)
        params: Params = {
            name: param.detach() + piece.view(-1, *param.shape)
            for (name, param), piece in zip(named.items(), pieces, strict=True)
        }
        x, y = (part[: len(deltas)] for part in self.new[1])
        return vmap(fleets.loss_of(self.finetuning.model))(params, x, y)
