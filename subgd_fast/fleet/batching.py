"""Tasks of any lengths, stacked into the few rectangular batches that an engine can run."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..errors import BackendError
from .engines import Batch, Engine, agree
from .randomness import Shuffler, task_keys
from .tasks import MODEL_ERRORS, LossFn, Task, blaming, group_by

_STEPS_PER_SHUFFLE = 32
_PADDING_TOLERANCE = 1e-5

_Results = tuple[Tensor, ...]  # each with one row per task


@dataclass
class _WholeTasks:
    rows: Tensor
    batch: Batch

    def next(self) -> Batch:
        return self.batch

    def keep(self, kept: Tensor) -> None:
        self.rows, self.batch = self.rows[kept], self.batch[kept]


class _Minibatches:
    def __init__(
        self, rows: Tensor, tasks: Sequence[Task], keys: Tensor, shufflers: list[Shuffler]
    ) -> None:
        self.rows, self._keys, self._shufflers = rows, keys, shufflers
        self._inputs, self._targets = (
            torch.cat(p).to(rows.device) for p in zip(*tasks, strict=True)
        )
        lengths = torch.tensor([len(inputs) for inputs, _ in tasks], device=rows.device)
        self._starts = lengths.cumsum(0) - lengths
        self._upcoming = rows.new_empty((len(rows), 0))  # [tasks, steps, batch size]

    def next(self) -> Batch:
        if self._upcoming.shape[1] == 0:
            drawn = np.stack([shuffler.take(_STEPS_PER_SHUFFLE) for shuffler in self._shufflers])
            self._upcoming = torch.from_numpy(drawn).to(self.rows.device)
        samples = self._upcoming[:, 0] + self._starts[:, None]
        self._upcoming = self._upcoming[:, 1:]
        return Batch(self._inputs[samples], self._targets[samples], self._keys)

    def keep(self, kept: Tensor) -> None:
        self.rows, self._keys = self.rows[kept], self._keys[kept]
        self._starts, self._upcoming = self._starts[kept], self._upcoming[kept]
        self._shufflers = [
            s for s, keep in zip(self._shufflers, kept.tolist(), strict=True) if keep
        ]


class Objective:
    """The losses and gradients of a set of tasks, each at its own row of weights.

    `ids` number the tasks as the caller does, and seed their randomness.
    """

    def __init__(
        self,
        engine: Engine,
        loss_fn: LossFn,
        tasks: Sequence[Task],
        ids: Sequence[int],
        seed: int,
        batch_size: int | None = None,
    ) -> None:
        self._engine, self._loss_fn, self._tasks = engine, loss_fn, tasks
        self._ids = torch.tensor(ids, device=engine.model.device)
        self._device = engine.model.device
        self._keys = task_keys(seed, ids, self._device)
        self._groups: list[_WholeTasks | _Minibatches] = []
        lengths = [len(inputs) for inputs, _ in tasks]

        def kind(row: int) -> Hashable:
            sampled = batch_size is not None and lengths[row] > batch_size
            # Lengths within a factor of two may be padded to a common one.
            band = None if sampled else (lengths[row] - 1).bit_length()
            return band, *((part.shape[1:], part.dtype, part.device) for part in tasks[row])

        for rows in group_by(kind, range(len(tasks))):
            if batch_size is not None and lengths[rows[0]] > batch_size:
                shufflers = [Shuffler(seed, ids[row], lengths[row], batch_size) for row in rows]
                index = torch.tensor(rows, device=self._device)
                members = [tasks[row] for row in rows]
                self._groups.append(_Minibatches(index, members, self._keys[index], shufflers))
            else:
                exact = [self._stack(same) for same in group_by(lengths.__getitem__, rows)]
                self._groups += self._padded_if_exact(exact) or exact

    def losses(self, theta: Tensor) -> Tensor:
        """[T], in eval mode. Tasks that were dropped get 0."""

        def evaluate(weights: Tensor, batch: Batch) -> _Results:
            return (self._engine.losses(self._loss_fn, weights, batch),)

        losses = theta.new_zeros(len(theta))
        for rows, batch in self._batches(len(theta)):
            losses[rows] = self._isolating(evaluate, theta[rows], batch, self._ids[rows])[0].to(
                theta
            )
        return losses

    def gradients(self, theta: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """[T, n] and the losses [T], on the next minibatch. A dropped task's row is undefined."""
        evaluate = partial(self._engine.gradients, self._loss_fn, step=step)
        grads, losses = torch.empty_like(theta), theta.new_zeros(len(theta))
        for rows, batch in self._batches(len(theta)):
            some_grads, some_losses = self._isolating(evaluate, theta[rows], batch, self._ids[rows])
            losses[rows] = some_losses.to(theta)
            if isinstance(rows, slice):
                return some_grads.contiguous(), losses
            grads[rows] = some_grads
        return grads, losses

    def _isolating(
        self,
        evaluate: Callable[[Tensor, Batch], _Results],
        theta: Tensor,
        batch: Batch,
        ids: Tensor,
    ) -> _Results:
        """A loss may raise on diverged weights, as a distribution does on a scale of NaN. Such a
        task gets NaN. One that fails at the base's weights too has bad data, and is named."""
        try:
            return evaluate(theta, batch)
        except (BackendError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            pass
        if len(theta) == 1:
            with blaming(int(ids)):
                return tuple(x * torch.nan for x in evaluate(self._engine.model.base[None], batch))
        halves = slice(len(theta) // 2), slice(len(theta) // 2, None)
        results = [
            self._isolating(evaluate, theta[half], batch[half], ids[half]) for half in halves
        ]
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def keep(self, kept: Tensor) -> None:
        """Stops working on the tasks where `kept` [T] is false."""
        if self._engine.keeps_shapes:
            return
        for group in self._groups:
            group.keep(kept[group.rows])
        self._groups = [group for group in self._groups if len(group.rows)]

    def _batches(self, count: int) -> Iterator[tuple[Tensor | slice, Batch]]:
        for group in self._groups:  # rows ascend, so a group of all of them needs no gathering
            yield slice(None) if len(group.rows) == count else group.rows, group.next()

    def _stack(self, rows: list[int]) -> _WholeTasks:
        tasks = [self._tasks[row] for row in rows]
        lengths = torch.tensor([len(inputs) for inputs, _ in tasks])[:, None]
        places = torch.arange(int(lengths.max()))
        # Padding repeats the last sample, which is sure to be valid input.
        samples = lengths.cumsum(0).sub(lengths) + places.minimum(lengths - 1)
        inputs, targets = (torch.cat(p)[samples].to(self._device) for p in zip(*tasks, strict=True))
        real = places < lengths
        shares = None if real.all() else (real / lengths.double()).to(self._engine.model.base)
        index = torch.tensor(rows, device=self._device)
        return _WholeTasks(index, Batch(inputs, targets, self._keys[index], shares))

    def _padded_if_exact(self, exact: list[_WholeTasks]) -> list[_WholeTasks]:
        """One padded batch in place of one per length, if every loss and gradient stays the same.

        They do not when samples interact: through class weights, ignored labels, a root of the
        mean, or a layer that normalizes over the batch.
        """
        if len(exact) == 1 or not self._engine.pads:
            return []
        padded = self._stack(sorted(row for group in exact for row in group.rows.tolist()))

        nearby = self._engine.model.near_base(1)

        def trial(group: _WholeTasks) -> _Results:
            theta = nearby.expand(len(group.rows), -1)
            return self._engine.trial_gradients(self._loss_fn, theta, group.batch)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results = trial(padded)
                for group in exact:
                    places = torch.searchsorted(padded.rows, group.rows)
                    pairs = zip(results, trial(group), strict=True)
                    if not all(
                        agree(ours[places], true, _PADDING_TOLERANCE) for ours, true in pairs
                    ):
                        return []
        except Exception:  # the loss cannot take one sample; other faults will surface unpadded
            return []
        return [padded]
