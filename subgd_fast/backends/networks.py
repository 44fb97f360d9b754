"""What a back end with native networks offers, and the form in which its extension takes them."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..reference.losses import Loss
from ..reference.networks import Euler, Layer, Network, Recurrent


class Unsupported(Exception):
    """Why a native engine cannot take this model, loss or data."""


class LoopSettings(NamedTuple):
    """The settings of a native training loop. A value of 0 switches its feature off."""

    steps: int
    batch_size: int
    validate_every: int
    patience: int  # if 0, the held-out losses are returned as scores
    record_every: int
    divergence_factor: float
    beta1: float
    beta2: float
    eps: float

    def ends_interval(self, step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.steps)

    def intervals(self, every: int) -> int:
        return -(-self.steps // every) if every else 0


@dataclass(frozen=True)
class Job:
    """The inputs of B training runs. Data comes in blocks [runs, samples, steps, features] with any
    strides."""

    loss: Loss
    base: Tensor
    rule: str  # "sgd", "adam" or "subgd"
    schedule: LoopSettings
    inputs: list[Tensor]
    targets: list[Tensor]
    held_out_inputs: list[Tensor]
    held_out_targets: list[Tensor]
    rates: Tensor  # [B]
    keys: Tensor  # [B]: the root of each run's dropout masks
    shuffles: Tensor | None  # [B, 4]: the state and increment of each run's PCG64


class Results(NamedTuple):
    theta: Tensor  # [B, n]: the best validated weights; else the last, or the base if they diverged
    coefficients: Tensor  # [B, r]: the coefficients of `theta`
    steps: Tensor  # [B]: the steps that led to `theta`
    diverged: Tensor  # [B]
    path: Tensor  # [B, records, n]: θ at each record. Undefined once a run has stopped
    scores: Tensor  # [B, 1 + validations], or [B, 0] with patience. Infinite from a divergence on
    losses: Tensor  # [B, 3]: the first training loss that is not 0, the highest and the last

    @classmethod
    def empty(cls, base: Tensor, count: int, rank: int, schedule: LoopSettings) -> "Results":
        scoring = schedule.validate_every and not schedule.patience
        scores = 1 + schedule.intervals(schedule.validate_every) if scoring else 0
        return cls(
            base.new_empty((count, len(base))),
            base.new_empty((count, rank)),
            base.new_empty(count, dtype=torch.int64),
            base.new_empty(count, dtype=torch.int64),
            base.new_empty((count, schedule.intervals(schedule.record_every), len(base))),
            base.new_empty((count, scores)),
            base.new_empty((count, 3)),
        )


class NetworkPlan(Protocol):
    """The ops on one native network.

    θ is [B, n], and data [B, samples, steps, features]. `keys` [B] is None in eval mode.
    """

    has_passes: bool  # whether fleet_backward and fleet_loss exist, or only the whole loop

    def check_loss(self, loss: Loss) -> None:
        """Raises Unsupported unless the kernels have it."""

    def fleet_forward(self, theta: Tensor, inputs: Tensor, keys: Tensor | None) -> Tensor: ...

    def fleet_backward(
        self, theta: Tensor, inputs: Tensor, deltas: Tensor, keys: Tensor | None
    ) -> Tensor: ...

    def fleet_loss(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, keys: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The losses [B], and with `keys` their gradients."""

    def fleet_hessian_products(
        self, loss: Loss, theta: Tensor, inputs: Tensor, targets: Tensor, vectors: Tensor
    ) -> Tensor | None:
        """None unless the kernels have them for this network and loss."""

    def fleet_descent(self, job: Job, subspace: Any, report: Callable[[int], object]) -> Results:
        """`subspace` is this back end's Plan, or None. `report` gets the steps taken meanwhile."""

    def working_bytes(self, samples: int, steps: int) -> tuple[int, int | None]:
        """Returns the bytes that one task needs while it runs, and how many tasks run at once. None
        means all of them."""


class ObservedBatch(NamedTuple):
    """B tasks with m observed outputs each. The last three are [B, m], in float64."""

    tasks: Tensor  # [B]: their rows in the job
    inputs: Tensor
    output_indices: Tensor
    channels: int
    targets: Tensor
    weights: Tensor
    outputs: Tensor  # those at z, which the result overwrites


class GaussNewtonJob(NamedTuple):
    """The inputs of `fleet_gauss_newton`, whose reference is `GaussNewton.run`."""

    base: Tensor
    directions: Tensor
    likelihood: str
    batches: list[ObservedBatch]
    noise: dict[str, Tensor]  # see `GivenNoise.arrays`
    typical_level: float  # NaN for the median
    max_steps: int
    tolerance: float
    z: Tensor  # [T, r] in float64: the start, which the result overwrites


@runtime_checkable
class IndexedOutputsPlan(Protocol):
    """Optional ops of a NetworkPlan: the outputs at given indices, and their Jacobians.

    All tensors but the inputs are contiguous.
    """

    def fleet_indexed_outputs(
        self, base: Tensor, directions: Tensor, z: Tensor, inputs: Tensor, output_indices: Tensor
    ) -> Tensor: ...

    def fleet_gauss_newton(
        self, job: GaussNewtonJob, report: Callable[[int], object]
    ) -> tuple[Tensor, Tensor]:
        """The spreads and the narrowing [2, T]; and the steps, and whether a task diverged and
        still moves [3, T]."""

    def fleet_jacobians(
        self, base: Tensor, directions: Tensor, z: Tensor, inputs: Tensor, output_indices: Tensor
    ) -> Tensor: ...


def flat_layers(layers: Iterable[Layer]) -> list[dict[str, Any]]:
    """Lists the layers as csrc/python/specs.cpp reads them. An Euler layer is followed by its
    `inner` ones."""
    flat = []
    for layer in layers:
        inner = flat_layers(layer.dynamics) if isinstance(layer, Euler) else []
        flat += [{**vars(layer), "kind": type(layer).__name__, "inner": len(inner)}, *inner]
    return flat


def job_fields(job: Job, results: Results) -> dict[str, Any]:
    settings = {"loss": asdict(job.loss), "schedule": job.schedule._asdict()}
    return {**vars(job), **results._asdict(), **settings}


def kept_features(network: Network) -> int:
    """At most this many values of one sample and step are kept for the backward pass."""

    def kept(layer: Layer) -> int:
        own = layer.kept * layer.outputs + layer.inputs * isinstance(layer, Recurrent)
        if isinstance(layer, Euler):
            return layer.stages * (own + layer.states + sum(map(kept, layer.dynamics)))
        return own

    return network.layers[0].inputs + sum(map(kept, network.layers))
