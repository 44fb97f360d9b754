"""Fleet files: r numbers a task, tied to a basis and a base. docs/file-format.md specifies them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..backends.basis import Basis
from ..errors import InputError, warn
from ..files import PathLike, atomic_write
from ..subspace.layout import digest_blocks
from .flat_model import FlatModel

FORMAT = "subgd_fast.fleet"
VERSION = 1


def _base_digest(model: FlatModel) -> str:
    return digest_blocks(t.detach().to_dense() for t in (model.base, *model.constants.values()))


def _basis_fields(basis: Basis) -> dict[str, object]:
    rows = (basis.rows(*block) for block in basis.blocks())
    return {
        "size": basis.size,
        "rank": basis.rank,
        "storage": str(basis.values.dtype).removeprefix("torch."),
        "basis_digest": digest_blocks(rows),
    }


def write(
    path: PathLike, model: FlatModel, basis: Basis, engine: str, tensors: dict[str, Tensor]
) -> None:
    fields = {**_basis_fields(basis), "base_digest": _base_digest(model), "engine": engine}
    metadata = {"format": FORMAT, "format_version": str(VERSION), "fleet": json.dumps(fields)}
    content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


@dataclass(frozen=True)
class FleetFile:
    path: PathLike
    fields: dict[str, object]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: PathLike) -> "FleetFile":
        if not Path(path).is_file():
            raise InputError(f"There is no file {path}. Give the path of a saved fleet.")
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                _check_format(path, metadata)
                tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            return cls(path, dict(json.loads(metadata["fleet"])), tensors)
        except InputError:
            raise
        except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise _damaged(path, error) from error

    def tensor(self, name: str, *shape: int | None, dtype: torch.dtype | None = None) -> Tensor:
        """Checked. None stands for any length above 0, and for any floating-point type."""
        found = self.tensors.get(name)
        fits = (
            found is not None
            and found.ndim == len(shape)
            and all(
                n == wanted or (n and not wanted)
                for n, wanted in zip(found.shape, shape, strict=True)
            )
            and found.dtype in ((dtype,) if dtype else (torch.float32, torch.float64))
        )
        if found is None or not fits or not found.isfinite().all():
            raise _damaged(self.path, f"invalid {name}")
        return found

    def choice(self, name: str, choices: list[str]) -> str:
        if not 0 <= (place := int(self.tensor(name, dtype=torch.int64))) < len(choices):
            raise _damaged(self.path, f"invalid {name}")
        return choices[place]

    def check_made_with(self, model: FlatModel, basis: Basis) -> None:
        ours = _basis_fields(basis)
        if missing := [key for key in (*ours, "base_digest") if key not in self.fields]:
            raise _damaged(self.path, f"no {missing[0]}")
        if differing := [key for key, value in ours.items() if self.fields[key] != value]:
            key = differing[0]
            cause = f"its {key} was {self.fields[key]}, and this one's is {ours[key]}"
            raise InputError(
                f"{self.path} was made with another subspace: "
                f"{'its directions differ' if key == 'basis_digest' else cause}. Coefficients mean "
                "nothing in another basis. Pass the subspace as it was then, or adapt again."
            )
        if self.fields["base_digest"] != _base_digest(model):
            warn(
                f"The model's weights are not those that {self.path} was adapted from. That is "
                "expected after a cast; otherwise load those weights first."
            )


def _check_format(path: PathLike, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} holds no fleet. Give a file that TaskModels.save wrote.")
    if (version := int(metadata["format_version"])) > VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this release reads ({VERSION}). "
            "Upgrade subgd_fast."
        )


def _damaged(path: PathLike, cause: object) -> InputError:
    return InputError(
        f"{path} is cut off, damaged or not a fleet file ({cause}). Copy it again, or adapt anew."
    )
