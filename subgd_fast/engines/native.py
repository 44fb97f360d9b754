"""A recognized network on a back end's own kernels."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from ..backends.networks import NetworkPlan, Unsupported
from ..errors import InputError
from ..reference.networks import Dropout, Loss, Network
from ..tasks.batch import Batch
from ..tasks.stacks import copied_together
from ..tasks.task_set import TaskSet
from .compiled import traced
from .dense_hessian import dense_hessian_products, has_dense_hessian
from .engine import Engine, Step, at_step, hessian_times, keys_of
from .loop import LoopEngine
from .losses import LossFn, loss_of_outputs
from .process_state import quiet_vmap
from .randomness import seeding
from .recognition.recognizer import RecognizedModel, plain_inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class NativeEngine(Engine):
    """With a native `loss`, the plan can run a whole loop. Otherwise torch evaluates the loss
    between native forward and backward passes."""

    name = "native"

    recognized: RecognizedModel
    plan: NetworkPlan
    loss: Loss | None = None
    batches_loss: bool = False  # whether vmap can evaluate a loss that is not native
    _hessians: dict[Hashable, Callable[..., Tensor]] = field(default_factory=dict, init=False)

    @property
    def network(self) -> Network:
        return self.recognized.network

    def as_loop(self) -> LoopEngine:
        """For eval mode, in which a recognized network draws nothing."""
        return LoopEngine(self.model, None, draws=False, draws_in_eval=False)

    def with_loss(self, loss_fn: LossFn) -> "NativeEngine":
        return replace(self, loss_fn=loss_fn, loss=None, batches_loss=True)

    def working_bytes(self, batch: Batch) -> tuple[int, int | None]:
        samples = batch.fields[0].shape[1]
        steps = batch.input_entries // max(samples * self.network.layers[0].inputs, 1)
        return self.plan.working_bytes(samples, steps)

    def sequences(self, batch: Batch) -> Tensor | None:
        """The inputs as [B, samples, steps, features], if the model is native on them."""
        with suppress(Unsupported):
            self.recognized.output_shape(tuple((x := plain_inputs(batch)).shape[1:]))
            return self._as_sequences(x)
        return None

    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        if not torch.is_autocast_enabled(theta.device.type):
            with suppress(Unsupported):
                return list(self._outputs(theta, plain_inputs(batch), None))
        return self.as_loop().outputs(theta, batch)  # inputs unlike those of training

    @torch.enable_grad()  # for a loss that differentiates, or hooks into the outputs
    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        if self.loss is not None:
            data = self._block(*batch.fields)
            return self.plan.fleet_loss(self.loss, theta.contiguous(), *data, None)[0]
        outputs = self._outputs(theta, batch.inputs, None).requires_grad_()
        return self._losses(outputs.clone(), batch).detach()

    @torch.enable_grad()
    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        batch = self._at_step(batch, step)
        theta, keys = theta.contiguous(), keys_of(batch)
        if self.loss is not None:
            losses, grads = self.plan.fleet_loss(
                self.loss, theta, *self._block(*batch.fields), keys
            )
            assert grads is not None
            return grads, losses
        outputs = self._outputs(theta, batch.inputs, keys).requires_grad_()
        losses = self._losses(outputs.clone(), batch)
        if not losses.requires_grad:  # on a blank batch, a loss may return a constant
            return torch.zeros_like(theta), losses
        (deltas,) = torch.autograd.grad(losses.sum(), outputs)
        inputs = self._as_sequences(batch.inputs)
        deltas = deltas.reshape(len(theta), *self.network.output_shape(*inputs.shape[1:3]))
        return self.plan.fleet_backward(theta, inputs, deltas, keys), losses.detach()

    def hessian_products(self, theta: Tensor, batch: Batch, step: int, vectors: Tensor) -> Tensor:
        """In torch, from the network's description."""
        if self.loss is not None and has_dense_hessian(self.network, self.loss):
            return dense_hessian_products(self.network, self.loss, theta, batch, vectors)
        shape = self.recognized.output_shape(tuple(batch.inputs.shape[1:]))

        @torch.enable_grad()
        def products(theta: Tensor, vectors: Tensor, keys: Tensor, *fields: Tensor) -> Tensor:
            theta = theta.detach().requires_grad_()
            outputs = vmap(self.network)(theta, self._as_sequences(fields[0]), keys)
            if self.loss is None:
                outputs = outputs.reshape(len(theta), *shape)
                losses = self._losses(outputs, Batch(batch.form, fields, keys))
            else:
                losses = vmap(self.loss)(outputs, self._block(*fields)[1])
            return hessian_times(losses, theta, vectors)

        keys = keys_of(self._at_step(batch, step))
        arguments = [t.contiguous() for t in (theta, vectors, keys, *batch.fields)]
        if self.loss is None or self.network.recurrent:
            return products(*arguments)
        # None of the caller's code is in it, so a recording can stand in.
        if (kind := batch.inputs.shape) not in self._hessians:
            self._hessians[kind] = recording = traced(products, arguments)
            recording.graph.eliminate_dead_code()
            recording.recompile()
        with torch.no_grad():
            return self._hessians[kind](*arguments)

    def blocks_of(self, tasks: TaskSet | None) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the targets for a whole loop, each [tasks, samples, steps, features]."""
        blocks = tasks.to(self.model.device).blocks() if tasks else ()
        ready = [self._block(*fields) for fields in blocks]
        return [x for x, _ in ready], [y for _, y in ready]

    def check_labels(self, tasks: TaskSet) -> None:
        if self.loss is None or self.loss.kind != "cross_entropy":
            return
        classes, ignored, first = self.network.layers[-1].outputs, self.loss.ignored, 0

        def out_of_bounds(labels: Tensor) -> Tensor:
            return ((labels < 0) | (labels >= classes)) & (labels != ignored)

        flags = [(out_of_bounds(labels).any(),) for _, labels in tasks.blocks()]
        if not any(flag for (flag,) in copied_together(flags, torch.device("cpu"))):
            return
        for _, labels in tasks.blocks():
            if (wrong := out_of_bounds(labels)).any():
                task, row, *_ = wrong.nonzero()[0].tolist()
                raise InputError(
                    f"The model or loss_fn failed on the data of {tasks.label(first + task)}: the "
                    f"label {int(labels[wrong][0])} is out of bounds, in row "
                    f"{tasks.origin(first + task, row)} of the targets. Number the classes from 0 "
                    f"to {classes - 1}."
                )
            first += len(labels)

    def _at_step(self, batch: Batch, step: Step) -> Batch:
        has_dropout = any(isinstance(layer, Dropout) for layer in self.network.layers)
        return at_step(batch, step) if has_dropout or self.loss is None else batch

    def _as_sequences(self, inputs: Tensor) -> Tensor:
        return inputs.resolve_neg().reshape(*inputs.shape[:2], -1, self.network.layers[0].inputs)

    def _block(self, *fields: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = fields
        x = self._as_sequences(inputs.to(self.model.device))
        samples, steps, _ = self.network.output_shape(*x.shape[1:3])
        return x, targets.to(x.device).resolve_neg().reshape(len(x), samples, steps, -1)

    def _outputs(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor:
        shape = self.recognized.output_shape(tuple(inputs.shape[1:]))
        outputs = self.plan.fleet_forward(theta.contiguous(), self._as_sequences(inputs), keys)
        return outputs.view(len(theta), *shape)

    def _losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        def of_one_task(y: Tensor, *fields: Tensor) -> Tensor:
            assert self.loss_fn is not None
            return loss_of_outputs(self.loss_fn, y, Batch(batch.form, fields))

        if self.batches_loss:
            with quiet_vmap():
                return vmap(of_one_task)(outputs, *batch.fields)
        losses = []
        with seeding(self.model.device, self.draws) as seed:
            for key, y, *fields in zip(
                keys_of(batch).tolist(), outputs, *batch.fields, strict=True
            ):
                seed(key)
                losses.append(of_one_task(y.clone(), *fields))
        return torch.stack(losses)
