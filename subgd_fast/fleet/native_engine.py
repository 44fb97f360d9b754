"""A recognized network on a back end's own kernels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from ..backends.interface import Backend
from ..backends.networks import Job, LoopSettings, Results, Unsupported
from ..errors import InputError
from ..reference.networks import Loss
from ..reference.randomness import mix
from .engines import Batch, Engine, LoopEngine, one_number, quiet_vmap
from .flat_model import FlatModel
from .randomness import generator_words, private_generator, task_keys
from .recognition.recognizer import RecognizedModel, check_plain
from .tasks import LossFn, Runs, Task
from .updates import Update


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

    @torch.no_grad()
    def losses(self, loss_fn: LossFn, theta: Tensor, batch: Batch) -> Tensor:
        outputs = self._forward(theta, batch.inputs, None)
        return self._losses(loss_fn, outputs, batch.targets, batch.keys)

    @torch.enable_grad()
    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        keys = mix(batch.keys, step)
        outputs = self._forward(theta, batch.inputs, keys).requires_grad_()
        losses = self._losses(loss_fn, outputs.clone(), batch.targets, keys)
        (deltas,) = torch.autograd.grad(losses.sum(), outputs)
        inputs = self._as_sequences(batch.inputs, 2)
        deltas = deltas.reshape(len(theta), *self._network.output_shape(*inputs.shape[1:3]))
        return self.plan.fleet_backward(theta.contiguous(), inputs, deltas, keys), losses.detach()

    def descend(
        self, update: Update, runs: Runs, settings: LoopSettings, report: Callable[[int], object]
    ) -> Results:
        assert self.loss is not None
        base = self.model.base
        sampled = settings.batch_size and any(len(x) > settings.batch_size for x, _ in runs.tasks)
        job = Job(
            *(self.loss, base, update.rule, settings),
            *self._sequences_of(runs.tasks),
            *self._sequences_of(runs.held_out),
            rates=base.new_tensor(runs.rates),
            keys=task_keys(runs.seed, runs.ids, base.device),
            shuffles=generator_words(runs.seed, runs.ids).to(base.device) if sampled else None,
        )
        return self.plan.fleet_descent(job, update.plan, report)

    def check_labels(self, tasks: Sequence[Task], what: str) -> None:
        if self.loss is None or self.loss.kind != "cross_entropy":
            return
        classes = self._network.layers[-1].outputs
        for index, (_, labels) in enumerate(tasks):
            wrong = ((labels < 0) | (labels >= classes)) & (labels != self.loss.ignored)
            if wrong.any():
                raise InputError(
                    f"The model or loss_fn failed on the data of {what} {index}: the label "
                    f"{int(labels[wrong][0])} is out of bounds. Number the classes from 0 to "
                    f"{classes - 1}."
                )

    def _as_sequences(self, inputs: Tensor, leading_axes: int) -> Tensor:
        features = self._network.layers[0].inputs
        return inputs.resolve_neg().reshape(*inputs.shape[:leading_axes], -1, features)

    def _sequences_of(self, tasks: Sequence[Task]) -> tuple[list[Tensor], list[Tensor]]:
        """Views, wherever the strides allow: overlapping windows of a series stay that series."""
        device, known = self.model.device, {}
        for task in tasks:
            if id(task) not in known:
                x = self._as_sequences(task[0].to(device), 1)
                samples, steps, _ = self._network.output_shape(*x.shape[:2])
                known[id(task)] = x, task[1].to(device).resolve_neg().reshape(samples, steps, -1)
        return [known[id(task)][0] for task in tasks], [known[id(task)][1] for task in tasks]

    def _forward(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
        shape = self.recognized.output_shape(tuple(inputs.shape[1:]))
        outputs = self.plan.fleet_forward(theta.contiguous(), self._as_sequences(inputs, 2), keys)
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
