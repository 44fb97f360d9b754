"""An engine for a model that is evaluated and differentiated, but has no loss to train on."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..backends.interface import Backend
from ..backends.networks import Unsupported
from .engine_choice import Work, choose_engine
from .engines import Engine
from .flat_model import FlatModel
from .native_engine import NativeEngine
from .recognition.vetting import vet_model


def _size_of(outputs: Any, _: Tensor) -> Any:
    """Stands in for a loss in the trials that choose an engine."""
    parts = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.is_floating_point()]
    return sum((part.float() - 1).square().mean() for part in parts)


def evaluation_engine(
    name: str, original: nn.Module, model: FlatModel, backend: Backend, inputs: Sequence[Tensor]
) -> Engine:
    """Puts `model` in eval mode. `inputs` holds one tensor for each task."""
    model.module.eval()
    if name in ("auto", "native"):
        with suppress(Unsupported):  # `choose_engine` will say why
            vet_model(original)
            kinds = {(x.shape, x.dtype, type(x), x.layout): x for x in inputs}
            engine = NativeEngine(model, backend, list(kinds.values()))
            engine.reason = "the model is a chain of native layers"
            return engine
    work = Work(_size_of, [(x, x) for x in inputs], None, [], len(inputs), stepwise=True)
    return choose_engine(name, original, model, backend, work)
