"""A recognized network on a back end's own kernels."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from ..backends.networks import NetworkPlan
from ..reference.losses import Loss
from ..reference.networks import Network
from ..tasks.batch import Batch
from ..tasks.task_set import TaskSet
from .compiled import traced
from .engine import Engine, Step, at_step, hessian_times, keys_of
from .loop import LoopEngine
from .losses import LossFn, loss_of_outputs
from .process_state import quiet_vmap
from .randomness import seeding
from .recognition.loss_recognizer import native_targets
from .recognition.recognizer import RecognizedModel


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
        """A loop engine for eval mode, in which a recognized network draws nothing."""
        return LoopEngine(self.model, None, draws=False, draws_in_eval=False)

    def with_loss(self, loss_fn: LossFn) -> "NativeEngine":
        return replace(self, loss_fn=loss_fn, loss=None, batches_loss=True)

    def working_bytes(self, batch: Batch) -> tuple[int, int | None]:
        samples = batch.fields[0].shape[1]
        steps = -(-batch.input_entries // max(samples * self.network.layers[0].inputs, 1))
        if len(batch.input_fields) > 1 and self.recognized.is_native_on(batch):
            steps = max(self.recognized.trace(batch.input_fields).steps)
        return self.plan.working_bytes(samples, steps)

    def sequences(self, batch: Batch) -> Tensor | None:
        """The inputs as [B, samples, steps, features], if the model is native on them."""
        with suppress(IndexError):
            if self.recognized.is_native_on(batch):
                return self.recognized.sequences(batch.input_fields)
        return None

    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        if torch.is_autocast_enabled(theta.device.type) or (x := self.sequences(batch)) is None:
            return self.as_loop().outputs(theta, batch)  # inputs unlike those of training
        outputs = self.plan.fleet_forward(theta.contiguous(), x, None)
        shaped = self.recognized.as_returned(outputs, batch.input_fields)
        return list(shaped if isinstance(shaped, Tensor) else zip(*shaped, strict=True))

    @torch.enable_grad()  # for a loss that differentiates, or hooks into the outputs
    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        theta = theta.contiguous()
        if self.loss is not None:
            return self.plan.fleet_loss(self.loss, theta, *self._block(batch), None)[0]
        outputs = self.plan.fleet_forward(
            theta, self.recognized.sequences(batch.input_fields), None
        )
        return self._losses(outputs.requires_grad_().clone(), batch).detach()

    @torch.enable_grad()
    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        batch = self._at_step(batch, step)
        theta, keys = theta.contiguous(), keys_of(batch)
        if self.loss is not None:
            losses, grads = self.plan.fleet_loss(self.loss, theta, *self._block(batch), keys)
            assert grads is not None
            return grads, losses
        inputs = self.recognized.sequences(batch.input_fields)
        outputs = self.plan.fleet_forward(theta, inputs, keys).requires_grad_()
        losses = self._losses(outputs.clone(), batch)
        if not losses.requires_grad:  # on a blank batch, a loss may return a constant
            return torch.zeros_like(theta), losses
        (deltas,) = torch.autograd.grad(losses.sum(), outputs)
        return self.plan.fleet_backward(theta, inputs, deltas, keys), losses.detach()

    def hessian_products(self, theta: Tensor, batch: Batch, step: int, vectors: Tensor) -> Tensor:
        """By a kernel, or else in torch, from the network's description."""

        @torch.enable_grad()
        def products(theta: Tensor, vectors: Tensor, keys: Tensor, x: Tensor, *y: Tensor) -> Tensor:
            theta = theta.detach().requires_grad_()
            outputs = vmap(self.network)(theta, x, keys)
            if self.loss is None:
                return hessian_times(self._losses(outputs, batch.with_keys(keys)), theta, vectors)
            return hessian_times(vmap(self.loss)(outputs, *y), theta, vectors)

        if self.loss is None:
            keys = keys_of(self._at_step(batch, step))
            return products(theta, vectors, keys, self.recognized.sequences(batch.input_fields))
        theta, vectors, (x, y) = theta.contiguous(), vectors.contiguous(), self._block(batch)
        if (found := self.plan.fleet_hessian_products(self.loss, theta, x, y, vectors)) is not None:
            return found
        keys = keys_of(self._at_step(batch, step))
        arguments = [t.contiguous() for t in (theta, vectors, keys, x, y)]
        if self.network.recurrent:
            return products(*arguments)
        # None of the caller's code is in it, so a recording can stand in.
        if (kind := x.shape) not in self._hessians:
            self._hessians[kind] = recording = traced(products, arguments)
            recording.graph.eliminate_dead_code()
            recording.recompile()
        with torch.no_grad():
            return self._hessians[kind](*arguments)

    def blocks_of(self, tasks: TaskSet | None) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the targets for a whole loop, each [tasks, samples, steps, features]."""
        if not tasks:
            return [], []
        device = self.model.device
        ready = [self._block(Batch(tasks.form, x).to(device)) for x in tasks.to(device).blocks()]
        return [x for x, _ in ready], [y for _, y in ready]

    def _at_step(self, batch: Batch, step: Step) -> Batch:
        return at_step(batch, step) if self.network.has_dropout or self.loss is None else batch

    def _block(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.loss is not None
        x = self.recognized.sequences(batch.input_fields)
        steps = self.network.output_shape(*x.shape[1:3])[1]
        return x, native_targets(self.loss, batch, steps)

    def _losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        def of_one_task(y: Tensor, *fields: Tensor) -> Tensor:
            assert self.loss_fn is not None
            returned = self.recognized.as_returned(y, batch.input_fields)
            return loss_of_outputs(self.loss_fn, returned, Batch(batch.form, fields))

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
