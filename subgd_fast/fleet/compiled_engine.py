"""The vmap engine's training step under torch.compile."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..errors import BackendError
from ..reference.randomness import mix
from .engines import Batch, VmapEngine
from .flat_model import FlatModel
from .tasks import LossFn


class CompiledEngine(VmapEngine):
    """Each shape of batch is traced to a graph of its own, so there is no limit on recompiling."""

    name, keeps_shapes = "compile", True

    def __init__(self, model: FlatModel, replaces_ops: bool) -> None:
        super().__init__(model, replaces_ops)
        self._graphs: dict[Hashable, Callable[..., tuple[Tensor, Tensor]]] = {}

    def gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch, step: int
    ) -> tuple[Tensor, Tensor]:
        shares = () if batch.shares is None else (batch.shares,)
        tensors = theta, batch.inputs, batch.targets, mix(batch.keys, step), *shares
        arguments = [tensor.contiguous() for tensor in tensors]
        kind = tuple((tensor.shape, tensor.dtype) for tensor in arguments)
        if kind not in self._graphs:
            # Faults of the data surface here, and are not blamed on the compiler.
            self.keyed_gradients(loss_fn, theta, Batch(*arguments[1:]))
            self._graphs[kind] = self._compile(loss_fn, arguments)
        with torch.no_grad():
            return self._graphs[kind](*arguments)

    def trial_gradients(
        self, loss_fn: LossFn, theta: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return super().gradients(loss_fn, theta, batch, 0)

    def _compile(self, loss_fn: LossFn, arguments: list[Tensor]) -> Callable[..., Any]:
        from torch.fx.experimental.proxy_tensor import make_fx  # takes a second to import

        def step(theta: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
            return self.keyed_gradients(loss_fn, theta, Batch(*batch))

        try:
            compiled = torch.compile(make_fx(step)(*arguments), fullgraph=True, dynamic=False)
            with torch.no_grad():
                compiled(*arguments)
        except Exception as error:
            cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
            raise BackendError(
                f"engine='compile' cannot run ({cause}). Use engine='auto'."
            ) from error
        return compiled

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graphs": {}}
