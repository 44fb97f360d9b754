"""One task after another in an ordinary module, which runs whatever a training loop can."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..tasks.batch import Batch
from .engine import Engine, Step, at_step, keys_of
from .flat_model import WorkingCopy
from .losses import task_loss
from .randomness import seeding

_Forward = Callable[[Batch], Any]


class LoopEngine(Engine):
    name = "loop"

    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        with torch.set_grad_enabled(self.predicts_with_graph):
            return self._evaluate(theta, batch, lambda f, samples: f(samples), self.draws_in_eval)

    @torch.enable_grad()  # for a model or a loss that differentiates
    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        draws = self.draws_in_eval or self.draws  # the loss may draw too
        return torch.stack(self._evaluate(theta, batch, partial(task_loss, self.loss_fn), draws))

    @torch.enable_grad()
    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        grads, losses = theta.new_empty(theta.shape), theta.new_empty(len(theta))
        with self.model.working_copy() as working, seeding(self.model.device, self.draws) as seed:
            for index, key, samples in _each(at_step(batch, step), seed, self.draws):
                working.load(theta[index])
                loss = task_loss(self.loss_fn, self._forward(working, key), samples)
                if loss.requires_grad:  # on a blank batch, a loss may return a constant
                    loss.backward()
                working.collect_gradient(grads[index])
                losses[index] = loss.detach()
        return grads, losses

    def _differentiable_losses(self, working: WorkingCopy, theta: Tensor, batch: Batch) -> Tensor:
        with seeding(self.model.device, self.draws) as seed:
            losses = [
                task_loss(self.loss_fn, self._forward(working, key, theta[index]), samples)
                for index, key, samples in _each(batch, seed, self.draws)
            ]
        return torch.stack(losses)

    def _evaluate(
        self, theta: Tensor, batch: Batch, run: Callable[[_Forward, Batch], Any], draws: bool | None
    ) -> list[Any]:
        """Without draws it holds no lock, so threads run side by side."""
        results = []
        with self.model.working_copy() as working, seeding(self.model.device, draws) as seed:
            for index, key, samples in _each(batch, seed, draws):
                working.load(theta[index])
                with working.evaluating():
                    result = run(self._forward(working, key), samples)
                # Cloned, since an output may be a parameter, which the next task overwrites.
                results.append(tree_map_only(Tensor, lambda part: part.detach().clone(), result))
        return results


def _each(
    batch: Batch, seed: Callable[[int], object], draws: bool | None
) -> Iterator[tuple[int, Tensor, Batch]]:
    """Each task's place, key and samples, with the generator seeded by that key."""
    keys = keys_of(batch)
    seeds = [] if draws is False else keys.tolist()  # which makes the host wait for a GPU
    for index, (key, *fields) in enumerate(zip(keys, *batch.fields, strict=True)):
        if seeds:
            seed(seeds[index])
        yield index, key, Batch(batch.form, tuple(fields))
