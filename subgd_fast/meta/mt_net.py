"""MT-net (Lee and Choi, 2018).

Its layers are T (W x + b). A task adapts only the rows of W and b that a mask M picks. For the
product A = T W, that step is ΔA = −lr · T M Tᵀ ∇A. So it runs here on the module as it is.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..engines.losses import LossFn
from ..tasks.form import Tasks
from .training import LearnedStep, MetaLearned, MetaTraining, Settings, learn_through_steps


class MaskedTransforms(LearnedStep):
    """A layer's tensors with the same number of rows share T and M.

    In training each step draws M from a relaxed Bernoulli distribution. Afterwards it holds the
    probabilities, so that adapting is repeatable.
    """

    def __init__(self, model: nn.Module, seed: int = 0) -> None:
        super().__init__(model)
        named = zip(self.layout.names, self.layout.shapes, strict=True)
        owners = [(name.rpartition(".")[0], (*shape, 1)[0]) for name, shape in named]
        layers = list(dict.fromkeys(owners))
        self._layer_of = [layers.index(owner) for owner in owners]
        self.transforms = nn.ParameterList(torch.eye(rows, device="cpu") for _, rows in layers)
        self.logits = nn.ParameterList(torch.zeros(rows, device="cpu") for _, rows in layers)
        self._generator = torch.Generator().manual_seed(seed)

    def start(self, theta: Tensor) -> Tensor:
        return self._join([self.transforms[layer] @ W for layer, W in self._matrices(theta)])

    def forward(self, g: Tensor) -> Tensor:
        P = [
            T * self._mask(z, len(g)) @ T.T
            for T, z in zip(self.transforms, self.logits, strict=True)
        ]
        return self._join([P[layer] @ G for layer, G in self._matrices(g)])

    def _matrices(self, flat: Tensor) -> list[tuple[int, Tensor]]:
        pieces = zip(self._layer_of, flat.split(self.layout.sizes, dim=1), strict=True)
        return [(i, piece.reshape(len(flat), len(self.logits[i]), -1)) for i, piece in pieces]

    def _mask(self, logits: Tensor, tasks: int) -> Tensor:
        if not self.training:
            return logits.sigmoid()
        uniform = torch.rand((tasks, 1, len(logits)), generator=self._generator, device="cpu")
        return (logits + uniform.logit(1e-6).to(logits)).sigmoid()


@torch.inference_mode(False)
def mt_net(
    model: nn.Module,
    tasks: Tasks,
    loss_fn: LossFn | None,
    *,
    first_order: bool = False,
    **options: Any,
) -> MetaLearned:
    """`maml` that also learns, for each layer, a subspace of its outputs to adapt in."""
    training = MetaTraining(model, tasks, loss_fn, Settings.of(options))
    step = MaskedTransforms(model, training.settings.seed)
    return learn_through_steps("MT-net", training, step, first_order)
