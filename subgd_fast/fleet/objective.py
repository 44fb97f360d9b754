"""The losses and gradients of tasks of any lengths, from the few batches that an engine can run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..engines.blame import blaming_a_row
from ..engines.blanks import Results, mended, mended_unseen
from ..engines.engine import Engine, Step, agree, at_step
from ..engines.loop import LoopEngine
from ..engines.process_state import quiet_trial
from ..engines.shares import labels_skipped, terms_of
from ..errors import MODEL_ERRORS, BackendError, InputError
from ..tasks.batch import Batch
from ..tasks.buckets import group_by
from ..tasks.sampling import Pool, Shuffler, task_keys
from ..tasks.task_set import TaskSet
from ..tasks.weights import along

# Minibatches are drawn for so many steps at a time, or for a GPU, up to so many samples.
_STEPS_PER_SHUFFLE, _MOST_DRAWN = 32, 1 << 23
_PADDING_TOLERANCE = 1e-5
_TRIAL_SAMPLES = 32

_Parts = Iterator[tuple[Batch, float]]  # whose losses are averaged, with these weights


@dataclass
class _WholeTasks:
    rows: Tensor
    batch: Batch

    def next(self) -> _Parts:
        yield self.batch, 1

    def keep(self, kept: Tensor) -> None:
        self.rows, self.batch = self.rows[kept], self.batch[kept]


class _Pieces:
    """One Dataset that is too long to be read at once."""

    def __init__(
        self, rows: Tensor, keys: Tensor, engine: Engine, tasks: TaskSet, batch_size: int | None
    ) -> None:
        self.rows, self._keys, self._tasks = rows, keys, tasks
        self._pieces = tasks.pieces(task := int(rows), batch_size)
        first = Batch(
            tasks.form, tasks.read(task, slice(min(max(self._pieces[0].stop, 2), _TRIAL_SAMPLES)))
        )
        with blaming_a_row(engine, tasks, task, batch_size):
            loop = LoopEngine(engine.model, engine.loss_fn)
            self._skipped = labels_skipped(loop, first.with_weights(None), batch_size)[0]

    def next(self) -> _Parts:
        for number, some in enumerate(self._pieces):
            batch = self._tasks.piece(int(self.rows), some, self.rows.device).with_keys(self._keys)
            if (w := batch.weights) is None:
                size = float(terms_of(batch[0], self._skipped).sum())
            elif size := float(w.sum()):
                batch = batch.with_weights(w / size)
            if size:
                yield at_step(batch, number), size

    def keep(self, kept: Tensor) -> None:
        self.rows = self.rows[kept]


class _Minibatches:
    def __init__(
        self, rows: Tensor, tasks: TaskSet, keys: Tensor, shufflers: list[Shuffler], size: int
    ) -> None:
        self.rows, self._keys, self._shufflers = rows, keys, shufflers
        self._pool = Pool(tasks, rows.device)
        self._members = torch.arange(len(rows), device=rows.device)
        self._lengths = rows.new_tensor(tasks.lengths)
        self._upcoming = rows.new_empty((len(rows), 0))  # [tasks, steps, batch size]
        self._samples = rows.new_empty((len(rows), size))

    def draw(self, steps_left: int) -> None:
        if self._upcoming.shape[1] == 0:
            steps = _STEPS_PER_SHUFFLE
            if not self.rows.is_cpu:
                steps = min(steps_left, max(steps, _MOST_DRAWN // self._samples.numel()))
            drawn = np.stack([shuffler.take(steps) for shuffler in self._shufflers])
            self._upcoming = torch.from_numpy(drawn).to(self.rows.device)
        self._samples.copy_(self._upcoming[:, 0])
        self._upcoming = self._upcoming[:, 1:]

    def next(self) -> _Parts:
        batch = self._pool.rows(self._members, self._samples).with_keys(self._keys)
        if (w := batch.weights) is not None:  # so that the mean over minibatches is the task's loss
            batch = batch.with_weights(w * along(self._lengths[self._members], w) / w.shape[1])
        yield batch, 1

    def keep(self, kept: Tensor) -> None:
        self.rows, self._keys = self.rows[kept], self._keys[kept]
        self._samples = self._samples[kept]
        self._members, self._upcoming = self._members[kept], self._upcoming[kept]
        self._shufflers = [self._shufflers[place] for place in kept.nonzero()[:, 0].tolist()]


class Objective:
    """Each task is at its own row of weights. `ids` number the tasks as the caller does, and seed
    their randomness. Unless they are `sampled`, `batch_size` only limits how much is read at once.
    One that is `unseen` never looks at a value, so that most losses of NaN stay NaN.
    """

    def __init__(
        self,
        engine: Engine,
        tasks: TaskSet,
        ids: Sequence[int],
        seed: int,
        batch_size: int | None,
        sampled: bool,
        unseen: bool = False,
    ) -> None:
        self._unseen, tasks = unseen, tasks.to(engine.model.device)
        self._engine, self._tasks, self._batch_size = engine, tasks, batch_size
        self._device, lengths = engine.model.device, tasks.lengths
        self._keys = task_keys(seed, ids, self._device)
        self._groups: list[_WholeTasks | _Pieces | _Minibatches] = []

        long = [t for t, n in enumerate(lengths) if sampled and batch_size and n > batch_size]
        for rows in group_by(tasks.sample_kind, long):
            (index, keys), size = self._index(rows), batch_size or 0
            shufflers = [Shuffler(seed, ids[row], lengths[row], size) for row in rows]
            self._groups.append(_Minibatches(index, tasks.subset(rows), keys, shufflers, size))
        for row in sorted(tasks.datasets.difference(long)):
            if len(tasks.pieces(row, batch_size)) > 1:
                index, keys = self._index([row])
                self._groups.append(_Pieces(index, keys, engine, tasks, batch_size))
                long.append(row)
        for rows in tasks.buckets(sorted(set(range(len(tasks))).difference(long)), padded=True):
            alike = group_by(lengths.__getitem__, rows)
            indices = self._index(list(chain(*alike)))[0].split(list(map(len, alike)))
            exact = list(map(self._stack, alike, indices))
            self._groups += self._padded_if_exact(rows, exact) or exact

    def draw(self, steps_left: int) -> None:
        """Moves on to the next minibatches."""
        for group in self._groups:
            if isinstance(group, _Minibatches):
                group.draw(steps_left)

    def losses(self, theta: Tensor) -> Tensor:
        """[T], in eval mode. Tasks that were dropped get 0."""

        def evaluate(weights: Tensor, batch: Batch) -> Results:
            return (self._engine.losses(weights, batch),)

        losses = theta.new_zeros(len(theta))
        for rows, (some,) in self._results(evaluate, theta):
            losses[rows] = some.to(theta)
        return losses

    def gradients(self, theta: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """[T, n] and the losses [T], on the drawn minibatch. A dropped task's row is undefined."""
        grads, losses = torch.empty_like(theta), theta.new_zeros(len(theta))
        for rows, some in self._results(partial(self._engine.gradients, step=step), theta):
            losses[rows] = some[1].to(theta)
            if isinstance(rows, slice):
                return some[0].contiguous(), losses
            grads[rows] = some[0]
        return grads, losses

    def keep(self, kept: Tensor) -> None:
        """Stops working on the tasks where `kept` [T] is false."""
        if self._engine.keeps_shapes:
            return
        for group in self._groups:
            group.keep(kept[group.rows])
        self._groups = [group for group in self._groups if len(group.rows)]

    def _results(
        self, evaluate: Callable[[Tensor, Batch], Results], theta: Tensor
    ) -> Iterator[tuple[Tensor | slice, Results]]:
        for group in self._groups:  # rows ascend, so a group of all of them needs no gathering
            rows = slice(None) if len(group.rows) == len(theta) else group.rows
            mean: Results = ()
            seen = 0.0
            for batch, size in group.next():
                part, seen = self._isolating(evaluate, theta[rows], batch, group.rows), seen + size
                pairs = zip(mean, part, strict=False)
                mean = tuple(old.lerp(new, size / seen) for old, new in pairs) or part
            if not mean:
                raise InputError(f"All labels of {self._tasks.label(int(group.rows))} are ignored.")
            yield rows, mean

    def _isolating(
        self,
        evaluate: Callable[[Tensor, Batch], Results],
        theta: Tensor,
        batch: Batch,
        rows: Tensor,
    ) -> Results:
        """A loss may raise on diverged weights, as a distribution does on a scale of NaN. Such a
        task gets NaN. One that fails at the base's weights too has bad data, and is named."""
        try:
            results = evaluate(theta, batch)
            if self._unseen:
                return mended_unseen(results)
            return mended(results, self._engine, evaluate, batch)
        except (BackendError, torch.OutOfMemoryError):
            raise
        except MODEL_ERRORS:
            pass
        if len(theta) == 1:
            with blaming_a_row(self._engine, self._tasks, int(rows), self._batch_size):
                return tuple(x * torch.nan for x in evaluate(self._engine.origin[None], batch))
        halves = slice(len(theta) // 2), slice(len(theta) // 2, None)
        parts = [self._isolating(evaluate, theta[h], batch[h], rows[h]) for h in halves]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _index(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(rows, device=self._device)
        return index, self._keys[index]

    def _stack(self, rows: list[int], index: Tensor) -> _WholeTasks:
        batch, real = self._tasks.batch(rows, self._device)
        if real is not None and (w := batch.weights) is not None:
            batch = batch.with_weights(w * along(real, w))
        elif real is not None and self._engine.drops_padding:
            batch = replace(batch, counts=real.sum(dim=1))
        elif real is not None:
            shares = real / real.sum(dim=1, keepdim=True).double()
            batch = batch.with_weights(shares.to(self._engine.origin))
        return _WholeTasks(index, batch.with_keys(self._keys[index]))

    def _padded_if_exact(self, rows: list[int], exact: list[_WholeTasks]) -> list[_WholeTasks]:
        """One padded batch in place of one per length, if every loss and gradient stays the same.

        They do not when samples interact: through class weights, ignored labels, a root of the
        mean, or a layer that normalizes over the batch.
        """
        engine = self._engine
        sure = engine.drops_padding and exact[0].batch.weights is None
        if len(exact) == 1 or not (sure or (engine.pads and engine.loss_fn is not None)):
            return []
        padded = self._stack(rows, self._index(rows)[0])
        if sure:
            return [padded]
        nearby = self._engine.model.near_base(1)

        def trial(group: _WholeTasks) -> Results:
            return self._engine.trial_gradients(nearby.expand(len(group.rows), -1), group.batch)

        try:
            with quiet_trial():
                places = torch.searchsorted(padded.rows, torch.cat([group.rows for group in exact]))
                for ours, *parts in zip(trial(padded), *map(trial, exact), strict=True):
                    if not agree(ours[places], torch.cat(parts), _PADDING_TOLERANCE):
                        return []
        except Exception:  # the loss cannot take one sample; other faults will surface unpadded
            return []
        return [padded]
