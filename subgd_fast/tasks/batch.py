"""Samples as an engine takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .form import Fields, Form, filled


@dataclass(frozen=True, slots=True)
class Batch:
    """The fields of B tasks, each [B, samples, ...]. Indexed by one task, it loses that axis.

    One more field than the form has holds the weights.
    """

    form: Form
    fields: Fields
    keys: Tensor | None = None  # [B]: the root of each task's randomness
    counts: Tensor | None = None  # [B]: the samples that are no padding, if an engine drops that

    @property
    def inputs(self) -> Any:
        return filled(self.form.inputs, self.fields)

    @property
    def targets(self) -> Any:
        return filled(self.form.targets, self.fields)

    @property
    def weights(self) -> Tensor | None:
        return self.fields[-1] if len(self.fields) > len(self.form.paths) else None

    @property
    def input_fields(self) -> Fields:
        return self.fields[: self.form.input_count]

    @property
    def input_entries(self) -> int:
        return sum(field.numel() for field in self.input_fields)

    def copied_inputs(self) -> Any:
        """For a model whose first layer may work in place."""
        return filled(self.form.inputs, [field.clone() for field in self.input_fields])

    def copied_targets(self) -> Any:
        """For a loss that may work in place."""
        return tree_map_only(Tensor, Tensor.clone, self.targets)

    def to(self, device: torch.device, copy: bool = False) -> "Batch":
        return self.map(lambda field: field.to(device, copy=copy))

    def only_inputs(self) -> "Batch":
        return Batch(self.form.only_inputs(), self.input_fields, self.keys, self.counts)

    def with_targets(self, targets: Tensor) -> "Batch":
        count = self.form.input_count
        form = Form(self.form.inputs, count, count, (*self.form.paths[:count], "targets"))
        return Batch(form, (*self.input_fields, targets), self.keys, self.counts)

    def with_weights(self, weights: Tensor | None) -> "Batch":
        fields = self.fields[: len(self.form.paths)]
        return Batch(
            self.form, fields if weights is None else (*fields, weights), self.keys, self.counts
        )

    def with_keys(self, keys: Tensor) -> "Batch":
        return Batch(self.form, self.fields, keys, self.counts)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(self.form, tuple(map(change, self.fields)), self.keys, self.counts)

    def samples(self, some: Tensor | slice) -> "Batch":
        """These samples of every task."""
        return self.map(lambda field: field[:, some])

    def __getitem__(self, tasks: Tensor | slice | int | None) -> "Batch":
        keys = None if self.keys is None else self.keys[tasks]
        counts = None if self.counts is None else self.counts[tasks]
        return Batch(self.form, tuple(field[tasks] for field in self.fields), keys, counts)

    def __len__(self) -> int:
        return self.fields[0].shape[0]
