"""The factored subspace of one PeftModel's adapter, as several tasks have trained it."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from ..checkpoints.alignment import align
from ..checkpoints.opening import open_module
from ..checkpoints.peft_model import live_adapter
from ..checkpoints.selection import Selection
from ..ranks import Ranks
from .adapter_source import AdapterSource
from .by_tensor import ByTensor
from .checkpoint_source import CheckpointSource
from .planning import Options
from .subspace import Subspace


def from_live_adapters(
    model: nn.Module,
    tasks: Iterable[tuple[str, Mapping[str, Tensor]]],
    options: Options,
    processes: Ranks,
    progress: bool | None,
) -> Subspace:
    """Each task is a label for messages, and its values of the model's trainable parameters."""
    base, selection = open_module(model, Selection())
    aligned = align(
        base, [live_adapter(model, values, label) for label, values in tasks], selection
    )
    source = CheckpointSource(aligned, processes)
    result = ByTensor(source.layout, options, processes).factored(
        AdapterSource(aligned), source.base_digests, progress, keep=True
    )
    return Subspace(result.contents, result.in_memory())
