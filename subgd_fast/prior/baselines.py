"""What a learned prior has to beat: the pooled model, and fine-tunes from it."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..engines.flat_model import FlatModel
from ..engines.losses import LossFn
from ..errors import SubGDWarning
from ..fleet.adaptation import finetune
from ..tasks.task_set import TaskSet
from .linear_family import last_layer

_RATES = 4e-3, 1e-3, 2.5e-4, 6e-5
_NEARLY_AS_GOOD = 1.5
_FINETUNING_SHARE = 0.25  # of the pooled model's rate


class Baselines(NamedTuple):
    """`steps` and `batch_size` are those of the evidence bound. `options` go to `finetune`."""

    model: FlatModel
    loss_fn: LossFn
    steps: int
    batch_size: int
    options: dict[str, Any]

    def pooled(self, everything: TaskSet, lr: float) -> Tensor:
        return (
            self.model.base
            + self._deltas(self.model.base, everything, 3 * self.steps // 4, lr, 8)[0]
        )

    def fastest_sound_rate(
        self, everything: TaskSet, error_of: Callable[[Tensor], float]
    ) -> tuple[float, Tensor]:
        """With its pooled model. Rates are tried from the top, while a lower one is far better."""
        best: tuple[float, Tensor, float] | None = None
        for lr in _RATES:
            error = error_of(base := self.pooled(everything, lr))
            # After a divergence, the pooled model is still the start.
            if (
                best is not None
                and not best[1].equal(self.model.base)
                and best[2] <= _NEARLY_AS_GOOD * error
            ):
                break
            best = lr, base, error
        assert best is not None
        return best[:2]

    def differences(
        self, base: Tensor, tasks: TaskSet, lr: float, only_head: bool = False
    ) -> Tensor:
        """[T, n], and zeros for a task that diverges."""
        steps = -(-self.steps // 8)
        if not only_head:
            return self._deltas(base, tasks, steps, _FINETUNING_SHARE * lr, 2)
        head, deltas = last_layer(self.model), base.new_zeros((len(tasks), len(base)))
        deltas[:, head] = self._deltas(base, tasks, -(-steps // 2), lr, 1, head)
        return deltas

    def _deltas(
        self,
        base: Tensor,
        tasks: TaskSet,
        steps: int,
        lr: float,
        batches: int,
        moving: Tensor | None = None,
    ) -> Tensor:
        module = self.model.with_weights(base)
        for part, given in zip(module.modules(), self.model.module.modules(), strict=True):
            part.training = given.training
        for name, moves in (
            self.model.layout.unflatten(moving).items() if moving is not None else ()
        ):
            module.get_parameter(name).requires_grad_(bool(moves.any()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SubGDWarning)  # the errors tell
            size = batches * self.batch_size
            return finetune(module, tasks, self.loss_fn, steps, lr, size, **self.options).deltas
