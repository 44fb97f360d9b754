"""A recognized network on a back end's own kernels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from ..backends.interface import Backend
from ..backends.networks import Job, LoopSettings, Results, Unsupported
from ..errors import InputError
from ..reference.networks import Dropout, Loss
from ..reference.randomness import mix
from .engines import Batch, Engine, LoopEngine, hessian_times, one_number, quiet_vmap
from .flat_model import FlatModel
from .randomness import generator_words, private_generator, task_keys
from .recognition.recognizer import RecognizedModel, check_plain
from .stretches import one_of_each, stretches_of
from .tasks import LossFn, Runs, Task
from .updates import Update

_STACKED_VALUES = 1 << 12


def _recorded(function: Callable[..., Tensor], arguments: list[Tensor]) -> Callable[..., Tensor]:
    from torch.fx.experimental.proxy_tensor import make_fx  # takes a second to import

    recording = make_fx(function)(*arguments)
    recording.graph.eliminate_dead_code()
    recording.recompile()
    return recording


def _stacked(tasks: Sequence[Task]) -> Iterator[Task]:
    """All the tasks in order, in blocks. Small neighbours of one shape are stacked, to save work on
    each. The rest are views, so overlapping windows of a series stay that series."""
    for start, stop, stacked in stretches_of(tasks):
        if stacked:
            yield stacked
        elif sum(part.numel() for part in tasks[start]) <= _STACKED_VALUES:
            xs, ys = zip(*tasks[start:stop], strict=True)
            yield torch.stack(xs), torch.stack(ys)
        else:
            yield from ((x[None], y[None]) for x, y in tasks[start:stop])


class NativeEngine(Engine):
    """With a native `loss`, `descend` runs the whole loop. Otherwise torch evaluates the loss
    between native forward and backward passes."""

    name = "native"

    def __init__(self, model: FlatModel, backend: Backend, inputs: Sequence[Tensor]) -> None:
        """Raises Unsupported unless the model is native on all these inputs."""
        super().__init__(model)
        for samples in inputs:
            check_plain(samples, torch.float32)
        self.recognized = RecognizedModel(model, self.working, (tuple(x.shape) for x in inputs))
        self._network = self.recognized.network
        self._has_dropout = any(isinstance(layer, Dropout) for layer in self._network.layers)
        self._hessians: dict[Hashable, Callable[..., Tensor]] = {}
        self.plan = backend.network(self._network)
        self.loss: Loss | None = None
        self.batches_loss = False  # whether vmap can evaluate a loss that is not native

    def working_bytes(self, inputs: Tensor) -> tuple[int, int | None]:
        steps = inputs[0].numel() // self._network.layers[0].inputs if len(inputs) else 0
        return self.plan.working_bytes(len(inputs), steps)

    def outputs(self, theta: Tensor, inputs: Tensor) -> list[Any]:
        if not torch.is_autocast_enabled(theta.device.type):
            with suppress(Unsupported):
                check_plain(inputs, torch.float32)
                return list(self._forward(theta, inputs, None))
        return LoopEngine(self.model).outputs(theta, inputs)  # inputs unlike those of training

    @torch.enable_grad()  # for a loss that differentiates, or hooks into the outputs
    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        if self.loss is not None:
            return self.plan.fleet_loss(
                self.loss, theta.contiguous(), *self._block(batch.inputs, batch.targets), None
            )[0]
        outputs = self._forward(theta, batch.inputs, None).requires_grad_()
        return self._losses(loss_fn, outputs.clone(), batch.targets, batch.keys).detach()

    @torch.enable_grad()
    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        keys = self._keys(batch, step)
        if self.loss is not None:
            data = self._block(batch.inputs, batch.targets)
            losses, grads = self.plan.fleet_loss(self.loss, theta.contiguous(), *data, keys)
            assert grads is not None
            return grads, losses
        outputs = self._forward(theta, batch.inputs, keys).requires_grad_()
        losses = self._losses(loss_fn, outputs.clone(), batch.targets, keys)
        (deltas,) = torch.autograd.grad(losses.sum(), outputs)
        inputs = self._as_sequences(batch.inputs)
        deltas = deltas.reshape(len(theta), *self._network.output_shape(*inputs.shape[1:3]))
        return self.plan.fleet_backward(theta.contiguous(), inputs, deltas, keys), losses.detach()

    def hessian_products(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int, vectors: Tensor
    ) -> Tensor:
        """In torch, from the network's description."""
        keys = self._keys(batch, step)
        shape = self.recognized.output_shape(tuple(batch.inputs.shape[1:]))

        @torch.enable_grad()
        def products(theta: Tensor, x: Tensor, y: Tensor, keys: Tensor, vectors: Tensor) -> Tensor:
            theta = theta.detach().requires_grad_()
            outputs = vmap(self._network)(theta, self._as_sequences(x), keys)
            if self.loss is None:
                losses = self._losses(loss_fn, outputs.reshape(len(theta), *shape), y, keys)
            else:
                losses = vmap(self.loss)(outputs, self._block(x, y)[1])
            return hessian_times(losses, theta, vectors)

        arguments = [t.contiguous() for t in (theta, batch.inputs, batch.targets, keys, vectors)]
        if self.loss is None or self._network.recurrent:
            return products(*arguments)
        # None of the caller's code is in it, so a recording can stand in.
        if (kind := batch.inputs.shape) not in self._hessians:
            self._hessians[kind] = _recorded(products, arguments)
        with torch.no_grad():
            return self._hessians[kind](*arguments)

    def descend(
        self, update: Update, runs: Runs, settings: LoopSettings, report: Callable[[int], object]
    ) -> Results:
        assert self.loss is not None
        base = self.model.base
        size = settings.batch_size
        sampled = size and any(len(x) > size for x, _ in one_of_each(runs.tasks))
        job = Job(
            *(self.loss, base, update.rule, settings),
            *self._blocks_of(runs.tasks),
            *self._blocks_of(runs.held_out),
            rates=base.new_tensor(runs.rates),
            keys=task_keys(runs.seed, runs.ids, base.device),
            shuffles=generator_words(runs.seed, runs.ids).to(base.device) if sampled else None,
        )
        return self.plan.fleet_descent(job, update.plan, report)

    def check_labels(self, tasks: Sequence[Task], what: str) -> None:
        if self.loss is None or self.loss.kind != "cross_entropy":
            return
        classes = self._network.layers[-1].outputs
        first = 0
        for _, labels in _stacked(tasks):
            wrong = ((labels < 0) | (labels >= classes)) & (labels != self.loss.ignored)
            if wrong.any():
                index = first + int(wrong.nonzero()[0, 0])
                raise InputError(
                    f"The model or loss_fn failed on the data of {what} {index}: the label "
                    f"{int(labels[wrong][0])} is out of bounds. Number the classes from 0 to "
                    f"{classes - 1}."
                )
            first += len(labels)

    def _keys(self, batch: Batch, step: int) -> Tensor:
        may_draw = self._has_dropout or self.loss is None
        return mix(batch.keys, step) if may_draw else batch.keys

    def _as_sequences(self, inputs: Tensor) -> Tensor:
        return inputs.resolve_neg().reshape(*inputs.shape[:2], -1, self._network.layers[0].inputs)

    def _blocks_of(self, tasks: Sequence[Task]) -> tuple[list[Tensor], list[Tensor]]:
        """Each is [tasks, samples, steps, features]."""
        ready = [self._block(x, y) for x, y in _stacked(tasks)]
        return [x for x, _ in ready], [y for _, y in ready]

    def _block(self, inputs: Tensor, targets: Tensor) -> Task:
        x = self._as_sequences(inputs.to(self.model.device))
        samples, steps, _ = self._network.output_shape(*x.shape[1:3])
        return x, targets.to(x.device).resolve_neg().reshape(len(x), samples, steps, -1)

    def _forward(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
        shape = self.recognized.output_shape(tuple(inputs.shape[1:]))
        outputs = self.plan.fleet_forward(theta.contiguous(), self._as_sequences(inputs), keys)
        return outputs.view(len(theta), *shape)

    def _losses(self, loss_fn: LossFn, outputs: Tensor, targets: Tensor, keys: Tensor) -> Tensor:
        if self.batches_loss:
            with quiet_vmap():
                return vmap(lambda y, target: one_number(loss_fn(y, target)))(outputs, targets)
        losses = []
        with private_generator(self.model.device) as seed:
            for y, target, key in zip(outputs, targets, keys.tolist(), strict=True):
                seed(key)
                losses.append(one_number(loss_fn(y.clone(), target)))
        return torch.stack(losses)
