"""Fleet files: each task's coefficients, tied to a basis and a base. See docs/file-format.md."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends.selection import select
from ..backends.self_checks import FleetSteps
from ..engines.flat_model import FlatModel
from ..errors import InputError, warn
from ..files import PathLike
from ..storage import container
from ..storage.container import StoredFile
from ..subspace.bases import Basis, Coordinates, JoinedBasis, SubspaceBasis
from ..subspace.layout import digest_blocks, movable
from ..subspace.subspace import Subspace
from ..tasks.names import Name
from .coverage import covered_by, in_tiles_for_solve
from .predictor import Predictor
from .table import Columns

FORMAT = container.Format("fleet", 2, "TaskModels.save")


def write(
    path: PathLike,
    predictor: Predictor,
    basis: Basis,
    names: list[Name],
    fields: dict[str, Any],
    tensors: dict[str, Tensor],
) -> None:
    model = predictor.model
    fields = {
        **basis.stored_form(),
        "base_digest": _digest(model),
        "engine": predictor.name,
        **fields,
    }
    if any(isinstance(name, str) for name in names):
        fields["names"] = [name if isinstance(name, str) else None for name in names]
    if not isinstance(basis, SubspaceBasis):  # a subspace knows these itself
        fields["parameters"] = dict(zip(model.layout.names, model.layout.shapes, strict=True))
        if model.thawed:
            fields["frozen"] = model.thawed
    container.write(path, FORMAT, fields, tensors)


def read_base(
    file: StoredFile,
    model: nn.Module,
    space: Subspace | None,
    memory: str | int | None,
    backend: str,
    device: torch.device | str | None,
) -> tuple[Predictor, Basis]:
    """Refuses a subspace or a model that the coefficients were not made for."""
    with file.refusing_damage():
        shapes = {
            name: tuple(shape) for name, shape in dict(file.fields.get("parameters", {})).items()
        }
        spans = tuple((int(start), int(stop)) for start, stop in file.fields.get("spans", ()))
        stored_size, stored_digest = file.fields["size"], file.fields["base_digest"]
        frozen = set(file.fields.get("frozen", ()))
    own = movable(model) | {n: p for n, p in model.named_parameters() if n in frozen}
    if odd := [name for name in shapes if name not in own or own[name].shape != shapes[name]]:
        raise InputError(
            f"{file.path} changes {odd[0]!r} of shape {list(shapes[odd[0]])}, and the model has no "
            "such trainable parameter. Pass the base model that the fleet was made from."
        )
    basis: Basis
    if spans and "basis_digest" not in file.fields:
        flat = FlatModel(model, device, only=shapes, evaluating=True)
        basis, check = Coordinates(flat.layout.size, spans), FleetSteps()
    elif space is None:
        raise InputError(f"The tasks in {file.path} lie in a subspace. Pass it as `space`.")
    else:
        flat, subspace = covered_by(space, model, device, also=shapes, evaluating=True)
        if file.fields.get("storage") == "float32":
            subspace = in_tiles_for_solve(subspace) or subspace
        _check_same_subspace(file, subspace)
        basis = JoinedBasis(Coordinates(subspace.size, spans), subspace) if spans else subspace
        check = FleetSteps(space.dtype)
    if shapes and tuple(shapes) != flat.layout.names:
        raise InputError(
            f"The model's parameters are in another order than those of {file.path}. Pass the base "
            "model that the fleet was made from."
        )
    if stored_size != basis.size or not all(0 <= a <= b <= basis.size for a, b in spans):
        raise file.damaged("invalid size")
    if stored_digest != _digest(flat):
        warn(
            f"The model's weights are not those that {file.path} was adapted from. That is "
            "expected after a cast; otherwise load those weights first."
        )
    chosen, saved = select(backend, flat.device, flat.dtype, check), file.fields.get("engine")
    name = (
        str(saved)
        if saved in ("loop", "shared") or (saved, chosen.name) == ("native", "cpu")
        else "vmap"
    )
    reason = "the fleet was loaded, and the first prediction will choose"
    return Predictor(flat, memory, chosen, name, reason, basis), basis


def read_table(file: StoredFile, model: FlatModel, basis: Basis) -> tuple[list[Name], Columns]:
    like = model.device, model.dtype
    rows = file.tensor("coefficients", None, basis.rank).to(*like)
    columns = {
        "coefficients": rows,
        "steps": file.tensor("steps", len(rows), dtype=torch.int64),
        "diverged": file.tensor("diverged", len(rows), dtype=torch.bool),
    }
    if "increments" in file.names:
        columns["increments"] = file.tensor("increments", len(rows), None, basis.size).to(*like)
    names = file.fields.get("names", [None] * len(rows))
    given = [name for name in names if name is not None] if isinstance(names, list) else [0]
    if {*map(type, given)} - {str} or len(set(given)) < len(given) or len(names) != len(rows):
        raise file.damaged("invalid names")
    return [place if name is None else name for place, name in enumerate(names)], columns


def _digest(model: FlatModel) -> str:
    tensors = *model.weights.values(), *model.constants.values()
    return digest_blocks(tensor.detach().to_dense() for tensor in tensors)


def _check_same_subspace(file: StoredFile, subspace: SubspaceBasis) -> None:
    for key, ours in subspace.stored_form().items():
        if key not in file.fields:
            raise file.damaged(f"no {key}")
        if file.fields[key] != ours:
            cause = f"its {key} was {file.fields[key]}, and this one's is {ours}"
            raise InputError(
                f"{file.path} was made with another subspace: "
                f"{'its directions differ' if key == 'basis_digest' else cause}. Coefficients mean "
                "nothing in another basis. Pass the subspace as it was then, or adapt again."
            )
