"""Runs the samples of many tasks as one batch. The frozen weights get no gradient."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from ...backends.networks import Unsupported
from ...errors import MODEL_ERRORS, BackendError
from ...precision import exactly
from ...subspace.bases import Basis, changes_of
from ...tasks.batch import Batch
from ...tasks.buckets import even_chunks
from ..calling import call_model, own_loss_of
from ..choice import Work
from ..engine import Engine, Step, at_step, keys_of
from ..flat_model import WorkingCopy
from ..losses import LossFn, loss_of_outputs, task_loss
from ..process_state import quiet_vmap
from ..randomness import borrowed_generator
from .prefix import PrefixCache
from .segments import Segments
from .separate_ops import SeparateOps
from .weights import Pass, PerTask, TaskWeight
from .wide import Scratch

_LEAST_TASKS_FOR_VMAP = 16  # of the loss


class Run(NamedTuple):
    """The model with some tasks' weights in it, and those tasks' samples one after another."""

    working: WorkingCopy
    during: Pass
    ops: SeparateOps
    samples: Batch
    theta: Tensor
    # Tensors that depend on θ, each with the leaf that stands for it in the model. Reentrant
    # checkpointing would go back through a graph that the layers share more than once.
    links: list[tuple[Tensor, Tensor]]
    undo: ExitStack


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedEngine(Engine):
    """Here a row of θ is a task's coefficients in `basis`, and not its weights."""

    name, drops_padding = "shared", True

    basis: Basis
    moving: slice  # the coefficients that get a gradient
    together: bool = True  # false if each task needs a pass of its own
    room: int = 0  # the working memory, beside the weights
    pass_bytes: int = 0  # of it, for the activations of one pass
    # These two change, and belong to one call that trains. An engine that predicts has neither.
    cache: PrefixCache | None = None
    scratch: Scratch | None = None

    @cached_property
    def origin(self) -> Tensor:
        return torch.zeros(self.basis.rank, dtype=self.model.dtype, device=self.model.device)

    @property
    def held_bytes(self) -> int:
        return self.model.nbytes + (self.cache.most_bytes if self.cache else 0)

    @property
    def default_memory(self) -> int:
        return self.model.nbytes + self.room

    def at(self, basis: Basis, coefficients: Tensor) -> Tensor:
        return coefficients

    def with_loss(self, loss_fn: LossFn) -> "SharedEngine":
        return replace(self, loss_fn=loss_fn, cache=None, scratch=None)

    def tasks_in_cache(self, work: Work) -> int | None:
        """How many tasks should be trained at a time, so that none's samples are forgotten."""
        if self.cache is None or not self.cache.bytes_per_sample:
            return None
        samples = sum(max(tasks.lengths) for tasks in work.sets)
        fitting = int(self.cache.most_bytes / (samples * self.cache.bytes_per_sample))
        return max(fitting, self.working_bytes(work.examples[0])[1])

    def working_bytes(self, batch: Batch) -> tuple[int, int]:
        each = max(int(self.bytes_per_input * batch[:1].input_entries), 1)
        return each, max(self.pass_bytes // each, 1) if self.together else 1

    def outputs(self, theta: Tensor, batch: Batch) -> list[Any]:
        def of_pass(theta: Tensor, batch: Batch) -> list[Any]:
            with self.running(theta, batch, training=False) as run:
                return tree_map_only(Tensor, Tensor.detach, self.divided_outputs(run))

        return list(chain(*self._in_passes(of_pass, theta, batch)))

    def losses(self, theta: Tensor, batch: Batch) -> Tensor:
        def of_pass(theta: Tensor, batch: Batch) -> Tensor:
            with self.running(theta, batch, training=False) as run:
                return self.losses_of(run).detach()

        return torch.cat(self._in_passes(of_pass, theta, batch))

    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        def of_pass(theta: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            with self.running(theta.detach().requires_grad_(), batch) as run:
                losses = self.losses_of(run)
                return self.backward(run, losses), losses.detach()

        grads, losses = zip(*self._in_passes(of_pass, theta, at_step(batch, step)), strict=True)
        return torch.cat(grads) if grads[1:] else grads[0], torch.cat(losses)

    @contextmanager
    def running(self, theta: Tensor, batch: Batch, training: bool = True) -> Iterator[Run]:
        """Without draws it holds no lock, so threads predict side by side."""
        length = batch.fields[0].shape[1]
        counts = [length] * len(batch) if batch.counts is None else batch.counts.tolist()
        samples = Batch(batch.form, tuple(field.flatten(0, 1) for field in batch.fields))
        if batch.counts is not None:
            samples = samples[
                (torch.arange(length, device=batch.counts.device) < batch.counts[:, None]).flatten()
            ]
        during, (weights, links) = Pass(Segments(counts, theta.device)), self._weights(theta)
        with ExitStack() as undo:
            working = undo.enter_context(self.model.working_copy(sharing=True))
            seed = undo.enter_context(borrowed_generator(theta.device)) if self.draws else None
            undo.enter_context(nullcontext() if training else working.evaluating())
            undo.callback(torch.clear_autocast_cache)  # which would keep this pass's weights
            stand_ins = {n: TaskWeight.of(working.params[n], w, during) for n, w in weights.items()}
            undo.enter_context(working.substituted(stand_ins))
            ops = SeparateOps(during, keys_of(batch), seed, self.scratch)
            yield Run(working, during, ops, samples, theta, links, undo)

    def forward(self, run: Run, samples: Batch) -> Any:
        self.replay_prefix(run, samples)
        with run.ops:
            return _call(run, samples)

    def replay_prefix(self, run: Run, samples: Batch) -> None:
        """To the end of the run, since a checkpointed block runs again in the backward pass."""
        if self.cache is not None:
            replaying = self.cache.replaying(run.working.module, samples, partial(_call, run))
            run.undo.enter_context(replaying)

    def divided_outputs(self, run: Run, outputs: Any = None) -> list[Any]:
        outputs = self.forward(run, run.samples) if outputs is None else outputs
        if len(segments := run.during.segments) == 1:
            return [outputs]
        return segments.divided(
            outputs, own_loss_of(outputs, len(segments)) if run.ops.has_split else None
        )

    def losses_of(self, run: Run, outputs: Any = None) -> Tensor:
        """[B]. `outputs` are those of `forward`, if that has run."""
        segments, samples, loss_fn = run.during.segments, run.samples, self.loss_fn
        if samples.weights is not None and loss_fn is None:  # a pass for each sample of one task
            return task_loss(None, partial(replace(self, cache=None).forward, run), samples)[None]
        outputs = self.forward(run, samples) if outputs is None else outputs
        if len(segments) == 1:
            return task_loss(loss_fn, lambda _: outputs, samples)[None]
        if loss_fn is None:
            if not run.ops.has_split or (losses := own_loss_of(outputs, len(segments))) is None:
                raise Unsupported("the model's own loss cannot be split into the tasks'")
            return losses

        def of_one(own: Any, *fields: Tensor) -> Tensor:
            return loss_of_outputs(loss_fn, own, Batch(samples.form, fields))

        many = len(segments) >= _LEAST_TASKS_FOR_VMAP
        if many and segments.are_even and segments.holds(outputs):
            with suppress(*MODEL_ERRORS), quiet_vmap():
                return vmap(of_one)(
                    *(x.unflatten(0, (len(segments), -1)) for x in (outputs, *samples.fields))
                )
        tasks = zip(
            self.divided_outputs(run, outputs), *map(segments.split, samples.fields), strict=True
        )
        return torch.stack([of_one(*task) for task in tasks])

    def backward(self, run: Run, losses: Tensor) -> Tensor:
        """The gradients [B, r]."""
        if not losses.requires_grad:  # on a blank batch, a loss may return a constant
            return torch.zeros_like(run.theta)
        ones = torch.ones_like(losses)
        with run.ops:  # given an edge and not a tensor, torch keeps it on for checkpointed blocks
            torch.autograd.backward([get_gradient_edge(losses)], [ones])
        if any(param.grad is not None for param in run.working.params.values()):
            run.working.module.zero_grad()
            raise Unsupported("the model uses an adapted weight outside torch's own layers")
        reached = [(tensor, leaf.grad) for tensor, leaf in run.links if leaf.grad is not None]
        if not reached:
            return torch.zeros_like(run.theta)
        tensors, grads = zip(*reached, strict=True)
        return torch.autograd.grad(tensors, run.theta, grads)[0]

    @torch.enable_grad()  # also for a model or a loss that differentiates
    def _in_passes(
        self, of_pass: Callable[[Tensor, Batch], Any], theta: Tensor, batch: Batch
    ) -> list[Any]:
        """Tasks take turns whenever their data leads the model where the trial's did not."""

        def of(tasks: range) -> list[Any]:
            some = slice(tasks.start, tasks.stop)
            try:
                return [of_pass(theta[some], batch[some])]
            except Unsupported as error:
                if len(tasks) == 1:
                    raise BackendError(
                        f"The shared engine cannot go on: {error}. Pass engine='loop'."
                    ) from error
            return [result for task in tasks for result in of(range(task, task + 1))]

        alone = batch.weights is not None and self.loss_fn is None
        most = 1 if alone else self.working_bytes(batch)[1]
        return list(chain(*map(of, even_chunks(range(len(batch)), most))))

    def _weights(self, theta: Tensor) -> tuple[dict[str, PerTask], list[tuple[Tensor, Tensor]]]:
        weights = {name: PerTask(base) for name, base in self.model.weights.items()}
        links, moving = [], range(self.basis.rank)[self.moving]

        def leaf_for(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                links.append((tensor, tensor.detach().requires_grad_()))
                return links[-1][1]
            return tensor

        dense = defaultdict(list)
        with exactly(theta.device):
            for name, change, column in changes_of(self.basis, self.model.layout, theta):
                core = change.core if column in moving else change.core.detach()
                if change.left is None:
                    dense[name].append(core)
                else:
                    weights[name].low_rank = change._replace(core=leaf_for(core))
        for name, differences in dense.items():
            base = weights[name].base
            own = sum(differences, base.reshape(-1)).view(len(theta), *base.shape)
            weights[name].own = leaf_for(own.to(base.dtype))
        return weights, links


def _call(run: Run, samples: Batch) -> Any:
    return call_model(run.working.module, samples.copied_inputs())
