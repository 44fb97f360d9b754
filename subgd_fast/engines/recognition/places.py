"""Where each weight of a model, and each constant of its forward pass, lies in a network's w."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..flat_model import WorkingCopy


class Places:
    """θ comes first, then the frozen tensors, and then the constants that traces ask for."""

    def __init__(self, working: WorkingCopy) -> None:
        tensors, trained = _weights_of(working), len(working.params)
        self._starts = list(accumulate((tensor.numel() for tensor in tensors), initial=0))
        self.size, self._end = self._starts[trained], self._starts[-1]
        self._frozen = [tensor.detach().flatten().clone() for tensor in tensors[trained:]]
        self._constants: dict[bytes, int] = {}

    def starts_in(self, working: WorkingCopy) -> dict[int, int]:
        """Where each of this copy's tensors starts, by the tensor's id."""
        return dict(zip(map(id, _weights_of(working)), self._starts, strict=False))

    def of_constants(self, values: Tensor) -> np.ndarray:
        """Equal constants get equal places, so that traces can be compared."""
        values = values.detach().float().cpu()
        if (key := values.numpy().tobytes()) not in self._constants:
            self._constants[key], self._end = self._end, self._end + values.numel()
            self._frozen.append(values.flatten().clone())
        return self._constants[key] + np.arange(values.numel()).reshape(values.shape)

    def frozen(self, like: Tensor) -> Tensor:
        return torch.cat([like[:0], *(values.to(like) for values in self._frozen)])


def _weights_of(working: WorkingCopy) -> list[Tensor]:
    frozen = [p for p in working.module.parameters() if not p.requires_grad]
    buffers = [b for b in working.module.buffers() if b.dtype == torch.float32]
    return [*working.params.values(), *frozen, *buffers]
