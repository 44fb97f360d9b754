"""Rows that were logged more than once. Their perfect agreement would pass for a lack of noise."""

import torch
from torch import Tensor

from ..tasks.batch import Batch

_SAME = 1e-6  # as a share of a value, which allows for a round trip through text


def counted_once(inputs: Batch, targets: Tensor, outputs: Tensor, w: Tensor) -> Tensor:
    """The weights `w`, with those of repeats at 0. All are [B, samples, ...].

    Equal inputs with different targets are true replicates, and stay. So do rows with different
    `outputs`, which a model tells apart by their place in time.
    """
    count, samples = targets.shape[:2]
    if samples < 2 or any(x.shape[:2] != (count, samples) for x in (*inputs.fields, outputs)):
        return w
    xs, weights = (
        [x.reshape(count, samples, -1) for x in inputs.fields],
        w.reshape(count, samples, -1),
    )
    # Equal rows become neighbours. Those of weight 0 go to the end.
    keys = torch.stack([_projected(x) for x in xs]).sum(dim=0).where(weights.any(dim=2), torch.nan)
    keys, order = keys.sort(dim=1, stable=True)
    if not (repeats := torch.isclose(keys[:, 1:], keys[:, :-1], 100 * _SAME, 0)).any():
        return w

    def like_the_last(values: Tensor, tolerance: float = _SAME) -> Tensor:
        rows = values.reshape(count, samples, -1).take_along_dim(order[..., None], dim=1).double()
        return torch.isclose(rows[:, 1:], rows[:, :-1], tolerance, 0, equal_nan=True).all(dim=2)

    for x in xs:
        repeats &= like_the_last(x, _SAME * x.is_floating_point())
    f = outputs.double().reshape(count, samples, -1).take_along_dim(order[..., None], dim=1)
    rounding = 100 * torch.finfo(outputs.dtype).eps * f.nan_to_num(0, 0, 0).abs().amax(dim=(1, 2))
    repeats &= f.diff(dim=1).abs().amax(dim=2) <= rounding[:, None]

    # A run of equal inputs is numbered by its first row in sorted order.
    places = torch.arange(samples, device=w.device).expand(count, -1)
    runs = places.masked_fill(torch.nn.functional.pad(repeats, (1, 0)), 0).cummax(dim=1).values
    differing = (repeats & ~like_the_last(targets)).long()
    mixed = torch.zeros_like(runs).scatter_add_(1, runs[:, 1:], differing).gather(1, runs) > 0
    firsts = order.gather(1, places.where(mixed, runs))[..., None].expand_as(weights)
    ordered = weights.take_along_dim(order[..., None], dim=1)
    return torch.zeros_like(weights).scatter_reduce_(1, firsts, ordered, "amax").view(w.shape)


def _projected(x: Tensor) -> Tensor:
    """[B, samples], onto a direction that no two different rows are likely to share."""
    direction = torch.arange(2, x.shape[2] + 2, dtype=torch.float64, device=x.device).sqrt().frac()
    return (x.double().nan_to_num(0, 0, 0) * (1 + direction)).sum(dim=2)
