"""The vmap engine's training step under torch.compile."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import BackendError
from ..tasks.batch import Batch
from .engine import Step, at_step, keys_of
from .process_state import PROCESS_STATE
from .vmap import VmapEngine


def traced(function: Callable[..., Any], arguments: list[Tensor]) -> Any:
    """A graph of the ops that the function runs on such arguments."""
    from torch.fx.experimental.proxy_tensor import make_fx  # takes a second to import

    with PROCESS_STATE:
        return make_fx(function)(*arguments)


@dataclass(frozen=True, eq=False)
class CompiledEngine(VmapEngine):
    """Each shape of batch is traced to a graph of its own, so there is no limit on recompiling."""

    name, keeps_shapes = "compile", True

    _graphs: dict[Hashable, Callable[..., Any]] = field(default_factory=dict, init=False)

    def gradients(self, theta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        def one_step(theta: Tensor, keys: Tensor, *fields: Tensor) -> tuple[Tensor, Tensor]:
            return self.keyed_gradients(theta, Batch(batch.form, fields, keys))

        arguments = [t.contiguous() for t in (theta, keys_of(at_step(batch, step)), *batch.fields)]
        kind = tuple((tensor.shape, tensor.dtype) for tensor in arguments)
        if kind not in self._graphs:
            one_step(*arguments)  # faults of the data surface here, and are not the compiler's
            self._graphs[kind] = _compiled(one_step, arguments)
        with torch.no_grad():
            return self._graphs[kind](*arguments)

    def trial_gradients(self, theta: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().gradients(theta, batch, 0)


def _compiled(function: Callable[..., Any], arguments: list[Tensor]) -> Callable[..., Any]:
    try:
        compiled = torch.compile(traced(function, arguments), fullgraph=True, dynamic=False)
        with torch.no_grad(), PROCESS_STATE:
            compiled(*arguments)
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
        raise BackendError(f"engine='compile' cannot run ({cause}). Use engine='auto'.") from error
    return compiled
