"""A module as a function of one flat parameter vector."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..backends.basis import allocate
from ..backends.selection import checked_device
from ..subspace.layout import Layout, common_device, movable, trainable
from .calling import call_model
from .process_state import PROCESS_STATE, differentiable_twice

_LARGE_BYTES = 1 << 21


def copy_module(module: nn.Module, sharing: bool = False, on_huge_pages: bool = False) -> nn.Module:
    """With `sharing`, the copy's parameters lie in the memory of the original's.

    A copy `on_huge_pages` is made several times as fast, but its tensors cannot be resized.
    """
    # deepcopy refuses computed tensors, such as the weight that the old weight_norm caches.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    for param in module.parameters():
        if sharing and type(param) is not nn.Parameter:
            computed[id(param)] = param
        elif sharing or (on_huge_pages and _is_large(param)):
            with torch.inference_mode(False):
                values = param.detach()
                values = values if sharing else allocate(param.shape, param.dtype).copy_(values)
                computed[id(param)] = nn.Parameter(values, param.requires_grad)
    with PROCESS_STATE, torch.inference_mode(False):  # another thread's trial may have a hook on it
        copied = copy.deepcopy(module, computed)
    for param in copied.parameters():
        if not param.is_leaf:  # as in the copy of a TorchScript module
            param.detach_().requires_grad_()
    return copied


def _is_large(param: Tensor) -> bool:
    """Whether it is large, and so plain that a copy of its values is a copy of it."""
    plain = type(param) is nn.Parameter and param.is_cpu and param.layout == torch.strided
    return plain and param.nbytes >= _LARGE_BYTES and param.is_contiguous()


class FlatModel:
    """A snapshot, so the caller's model is never changed, and may change later.

    θ holds the trainable parameters, or else those that `only` names, frozen or not.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str | None = None,
        *,
        only: Collection[str] | None = None,
        evaluating: bool = False,
        copied: bool = True,
    ) -> None:
        trainable(model) if only is None else movable(model)  # their checks come before the copy
        self.module = copy_module(model, on_huge_pages=True) if copied else model
        self._switched = []  # frozen here and not in the caller's model, or the other way round
        for name, param in self.module.named_parameters():
            if only is not None and param.requires_grad != (name in only):
                self._switched.append(name)
                param.requires_grad_(name in only)
        if evaluating:
            self.module.eval()
        if device is not None:
            self.module.to(checked_device(device))
        params = trainable(self.module)
        self.layout = Layout.of(params)
        self.device = common_device(params.values())
        # Weights are kept in float32 or wider, so that small steps add up.
        wide = any(param.dtype == torch.float64 for param in params.values())
        self.dtype = torch.float64 if wide else torch.float32
        self.weights = {name: param.detach() for name, param in params.items()}
        self.tolerance = max(1e-3, *(16 * torch.finfo(p.dtype).eps for p in params.values()))
        self._needs_plain_kernels = any(isinstance(m, nn.RNNBase) for m in self.module.modules())
        self._idle: dict[bool, list[WorkingCopy]] = {False: [], True: []}

    @cached_property
    def base(self) -> Tensor:
        """θ₀ [n]. The shared-base engine does without it."""
        with torch.inference_mode(False):
            return torch.cat([w.reshape(-1).to(self.dtype) for w in self.weights.values()])

    @cached_property
    def nbytes(self) -> int:
        """The bytes of all parameters, frozen ones included."""
        return sum(param.nbytes for param in self.module.parameters())

    @property
    def thawed(self) -> list[str]:
        """The tensors of θ that are frozen in the caller's model."""
        return [name for name in self._switched if name in self.weights]

    def near_base(self, count: int) -> Tensor:
        """Weights [count, n] for trials. At the base itself, a layer of zeros can hide anything."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(count, len(self.base), generator=generator, device="cpu").to(self.base)
        return noise.mul_(0.01 + 0.05 * self.base.abs()).add_(self.base)

    @property
    def constants(self) -> dict[str, Tensor]:
        """The frozen parameters and the buffers."""
        frozen = {n: p for n, p in self.module.named_parameters() if not p.requires_grad}
        return {**frozen, **dict(self.module.named_buffers())}

    def differentiating_twice(self, run: Callable[[], Tensor]) -> Tensor:
        """Fused kernels are switched off, for the whole process, only if this model has any."""
        if not self._needs_plain_kernels:
            with suppress(RuntimeError):  # any other fault will recur
                return run()
        with differentiable_twice():
            result = run()
        self._needs_plain_kernels = True
        return result

    def with_weights(self, theta: Tensor) -> nn.Module:
        working = WorkingCopy(self)
        working.load(theta)
        return self._frozen_as_given(working.module).eval()

    def as_given(self) -> nn.Module:
        """The caller's model as it was. It shares the snapshot's weights, so only read it."""
        return self._frozen_as_given(copy_module(self.module, sharing=True))

    def _frozen_as_given(self, module: nn.Module) -> nn.Module:
        for name in self._switched:
            module.get_parameter(name).requires_grad_(name not in self.weights)
        return module

    @contextmanager
    def working_copy(self, sharing: bool = False) -> Iterator["WorkingCopy"]:
        """Lends a copy that nobody else uses meanwhile, and keeps it for the next caller.

        One that is `sharing` the weights takes no memory for them, and must not `load` any.
        """
        try:
            working = self._idle[sharing].pop()
        except IndexError:
            working = WorkingCopy(self, sharing)
            if self.device.type == "cuda":
                working.prepare_for_cudnn()
        try:
            yield working
        finally:
            self._idle[sharing].append(working)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {False: [], True: []}}


def _paths_in(module: nn.Module) -> dict[str, str]:
    """The name of the tensor in each place. Unlike torch's own tying, it has one path to a layer
    that is used twice, which would otherwise be left with the stand-in."""
    name_of = {t: name for name, t in (*module.named_parameters(), *module.named_buffers())}
    return {
        path: name_of[tensor]
        for prefix, part in module.named_modules()
        for own in (part.named_parameters, part.named_buffers)
        for path, tensor in own(prefix, recurse=False, remove_duplicate=False)
    }


class WorkingCopy:
    """A copy to run, with each layer in the mode that the caller's had.

    Buffers are frozen: a task is its weight difference and nothing else. Layers with running
    statistics therefore normalize by the base's, in training too.
    """

    def __init__(self, model: FlatModel, sharing: bool = False) -> None:
        self._layout = model.layout
        self._buffers = dict(model.module.named_buffers())
        self.module = copy_module(model.module, sharing)
        named = dict(self.module.named_parameters())
        self.params = {name: named[name] for name in model.layout.names}
        self._paths = _paths_in(self.module)
        self._modes = {
            part: part.training and not getattr(part, "track_running_stats", False)
            for part in self.module.modules()
        }
        self._restore_modes()

    def prepare_for_cudnn(self) -> None:
        """cuDNN's recurrent layers want their weights in one piece, and differentiate only in
        training mode, which without dropout is the same as eval mode."""
        for part, training in self._modes.items():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()
                part.dropout, self._modes[part] = part.dropout * training, True
        self._restore_modes()

    def call(self, inputs: Any, theta: Tensor | None = None) -> Any:
        """At the weights that were loaded, or at θ without storing it, which vmap can trace."""
        if theta is None:
            return call_model(self.module, inputs)
        params = {n: p.to(self.params[n].dtype) for n, p in self._layout.unflatten(theta).items()}
        tensors = params | {name: buffer.clone() for name, buffer in self._buffers.items()}
        placed = {path: tensors[name] for path, name in self._paths.items() if name in tensors}

        def at_theta(*args: Any, **kwargs: Any) -> Any:
            return functional_call(self.module, placed, args, kwargs, tie_weights=False)

        return call_model(self.module, inputs, at_theta)

    @torch.no_grad()
    def load(self, theta: Tensor) -> None:
        torch.clear_autocast_cache()  # or it keeps the weights that were loaded first
        for param, value in zip(
            self.params.values(), self._layout.unflatten(theta).values(), strict=True
        ):
            param.copy_(value).grad = None
        self._restore_buffers()

    @contextmanager
    def substituted(self, stand_ins: Mapping[str, Tensor]) -> Iterator[None]:
        """Within the block, the layers find these tensors in place of their parameters."""
        self._restore_buffers()
        try:
            for own, attribute, name in self._places:
                own[attribute] = stand_ins[name]
            yield
        finally:
            for own, attribute, name in self._places:
                own[attribute] = self.params[name]

    @cached_property
    def _places(self) -> list[tuple[dict[str, Any], str, str]]:
        """Where the layers keep each tensor of θ. A tied one has several places."""
        name_of = {param: name for name, param in self.params.items()}
        return [
            (part._parameters, attribute, name_of[param])
            for part in self.module.modules()
            for attribute, param in part._parameters.items()
            if param in name_of
        ]

    @torch.no_grad()
    def _restore_buffers(self) -> None:
        for name, buffer in list(self.module.named_buffers()):
            if (frozen := self._buffers.get(name)) is not None and frozen.shape == buffer.shape:
                buffer.copy_(frozen)
                continue
            path, _, key = name.rpartition(".")
            if key not in (part := self.module.get_submodule(path))._non_persistent_buffers_set:
                part._buffers[key] = frozen if frozen is None else frozen.clone()  # it is no cache

    def collect_gradient(self, out: Tensor) -> None:
        for param, piece in zip(
            self.params.values(), self._layout.unflatten(out).values(), strict=True
        ):
            piece.zero_() if param.grad is None else piece.copy_(param.grad.to_dense())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.module.training
        self.module.eval()
        try:
            yield
        finally:
            self.module.train(was_training)  # a layer may do more there than set its flag
            self._restore_modes()

    def _restore_modes(self) -> None:
        for part, training in self._modes.items():
            if part.training != training:
                part.training = training
