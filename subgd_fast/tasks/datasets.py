"""Reading some rows of a map-style Dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..errors import MODEL_ERRORS, InputError
from .form import Fields, Form, as_tensor, parts_of


def is_dataset(task: Any, label: str) -> bool:
    """By its methods, since the datasets of other libraries do not derive from torch's."""
    if isinstance(task, DataLoader | IterableDataset):
        raise InputError(
            f"The {label} is a {type(task).__name__}, whose samples cannot be read by index. Pass "
            "a map-style Dataset, such as loader.dataset, and set batch_size."
        )
    if isinstance(task, tuple | list | Mapping | str | bytes) or hasattr(task, "__array__"):
        return False
    return hasattr(task, "__getitem__") and hasattr(task, "__len__")


class DatasetReader:
    """Every sample must be like that of row `first`, which it keeps as `example`."""

    def __init__(
        self, dataset: Any, first: int, dtype: torch.dtype, label: str, own_loss: bool
    ) -> None:
        self._dataset, self._dtype, self._label, self._own_loss = dataset, dtype, label, own_loss
        self._first = first
        self.form, self.example = self._sample(first)

    def __call__(self, rows: Sequence[int]) -> Fields:
        samples = []
        for row in rows:
            form, sample = self._sample(row)
            self.form.check_same(form, f"row {row} of {self._label}", f"row {self._first}")
            for path, ours, first in zip(form.paths, sample, self.example, strict=True):
                if (ours.shape, ours.dtype) != (first.shape, first.dtype):
                    raise InputError(
                        f"The {path} of {self._label} are {ours.dtype} {list(ours.shape)} in row "
                        f"{row}, and {first.dtype} {list(first.shape)} in row {self._first}. Pad "
                        "or convert the samples to one shape and dtype."
                    )
            samples.append(sample)
        return tuple(map(torch.stack, zip(*samples, strict=True)))

    def _sample(self, row: int) -> tuple[Form, Fields]:
        label = f"row {row} of {self._label}"
        try:
            sample = self._dataset[row]
        except (*MODEL_ERRORS, LookupError, OSError) as error:
            raise InputError(f"The Dataset failed to give {label}: {error!r}.") from error
        form, leaves = Form.of(*parts_of(sample, label, self._own_loss), sample=True)
        fields = tuple(
            as_tensor(leaf, self._dtype, f"{path} in {label}").clone()  # it may reuse a buffer
            for path, leaf in zip(form.paths, leaves, strict=True)
        )
        return replace(form, collated=isinstance(sample, Mapping)), fields
