"""Finds a subspace's tensors among a model's parameters, by name or value, never by order."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from torch import Tensor, nn

from ..checkpoints.names import (
    IF_RENAMED,
    added_prefix,
    lora_factor_of,
    modern_name,
    plain_name,
    saved_copy_of,
    unwrapped_name,
)
from ..checkpoints.peft_model import is_saved_module, running_copy
from ..errors import InputError, some_of, warn
from .layout import Layout, digest

_WRONG_MODEL = "Use a subspace that was learned for this model"


def match_named(
    layout: Layout, named: Iterable[tuple[str, Tensor]], *, partial: bool = False
) -> list[Tensor]:
    """The tensors of `layout`, in its order. Tied tensors may come under all their names.

    A plain model's names are found among those of its PeftModel, and the reverse.
    Trainable parameters that the layout leaves out are refused, unless `partial` is true.
    """
    named = list(named)
    exact: dict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in named:
        exact[name].add(tensor)
    if all(name in exact for name in layout.names):
        found = [exact[name] for name in layout.names]
    else:
        # A subspace that has PEFT's names means those very tensors, if the model has them.
        found = _candidates(layout, named, plain_name) if _any_from_peft(layout.names) else []
        if not found or not all(found):
            found = _candidates(layout, _without_idle_copies(named), _usual_name)

    if missing := [name for name, some in zip(layout.names, found, strict=True) if not some]:
        has_others = not set().union(*found).issuperset(tensor for _, tensor in named)
        raise InputError(
            f"The subspace covers {some_of(missing)}, which the model's parameters do not include. "
            f"{_WRONG_MODEL}, and pass all of model.named_parameters(), frozen ones too. Buffers "
            f"must be excluded when it is extracted.{IF_RENAMED if has_others else ''}"
        )
    matched: dict[Tensor, str] = {}
    for name, shape, (tensor, *others) in zip(layout.names, layout.shapes, found, strict=True):
        if others and name in layout.aliases and any(saved_copy_of(n) for n, _ in named):
            raise InputError(
                f"{some_of([name, *layout.aliases[name]])} are tied in the subspace, but separate "
                "in the model. If modules_to_save has parted them, set ensure_weight_tying=True."
            )
        if others:
            raise InputError(f"Several parameters could be {name!r}. Give each its own name.")
        if tensor in matched:
            raise InputError(
                f"{matched[tensor]!r} and {name!r} are tied in the model, but separate in the "
                f"subspace. {_WRONG_MODEL}."
            )
        if tensor.shape != shape:
            raise InputError(
                f"{name!r} has shape {list(tensor.shape)} in the model and {list(shape)} in the "
                f"subspace. {_WRONG_MODEL}."
            )
        matched[tensor] = name
    if not partial:
        uncovered = [(name, tensor) for name, tensor in named if tensor not in matched]
        check_uncovered(uncovered, covers_factors=any(map(lora_factor_of, layout.names)))
    return list(matched)


def match_bare(layout: Layout, digests: Sequence[str], params: Sequence[Tensor]) -> list[Tensor]:
    """Finds the tensors of `layout` among unnamed parameters, by their values or modules."""
    params = list(dict.fromkeys(params))
    by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for param in params:
        by_shape[tuple(param.shape)].append(param)
    wanted: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, shape in enumerate(layout.shapes):
        wanted[shape].append(index)

    matched: dict[int, Tensor] = {}
    for shape, indices in wanted.items():
        candidates = by_shape[shape]
        if len(candidates) < len(indices):
            names = some_of([layout.names[index] for index in indices])
            raise InputError(
                f"The subspace covers {names} of shape {list(shape)}, but {len(candidates)} of the "
                f"parameters have that shape. {_WRONG_MODEL}, and pass all its parameters."
            )
        found = _tell_apart([digests[index] for index in indices], candidates)
        matched.update(zip(indices, found, strict=False))

    in_doubt = len(matched) < len(layout.names)
    # In a PeftModel, the base's values may lead to the frozen original of a saved module.
    if in_doubt or set(matched.values()) != {param for param in params if param.requires_grad}:
        owners = _owners(params)
        from_peft = _any_from_peft(name for named in owners for name, _ in named)
        if (in_doubt or from_peft) and (named := _match_by_owner(layout, params, owners)):
            return named
        if from_peft:
            _blame_by_name(layout, owners)
        if in_doubt and not owners:  # no name can contradict a shape that only one tensor has
            matched.update(
                {ids[0]: by_shape[s][0] for s, ids in wanted.items() if len(by_shape[s]) == 1}
            )
    if doubtful := [name for index, name in enumerate(layout.names) if index not in matched]:
        raise InputError(
            f"Cannot tell for certain which parameters are {some_of(doubtful)}. Pass "
            "model.named_parameters() in place of model.parameters()."
        )
    covered = set(matched.values())
    check_uncovered([(f"shape {list(p.shape)}", p) for p in params if p not in covered])
    return [matched[index] for index in range(len(layout.names))]


def check_uncovered(
    uncovered: Iterable[tuple[str, Tensor]], *, covers_factors: bool = False
) -> None:
    """Refuses trainable parameters outside the subspace, since no step would ever move them."""
    if names := [name for name, tensor in uncovered if tensor.requires_grad and tensor.numel()]:
        remedy = f"{_WRONG_MODEL}, or freeze them with requires_grad_(False)."
        if any(map(lora_factor_of, names)) and not covers_factors:
            remedy = (
                "adapt and tune take a PeftModel as it is. For an optimizer, freeze the LoRA "
                "factors and unfreeze the weights that the subspace covers, or use the plain model."
            )
        raise InputError(
            f"The subspace does not cover the trainable parameters {some_of(names)}. {remedy}"
        )


def warn_if_not_base(digests: Sequence[str], tensors: Sequence[Tensor]) -> None:
    if any(not t.is_meta and digest(t) != d for d, t in zip(digests, tensors, strict=True)):
        warn(
            "The model's weights are not those that the subspace was learned from. That is "
            "expected after a cast or an earlier adaptation; otherwise load the base weights first."
        )


def _usual_name(name: str) -> str:
    return modern_name(unwrapped_name(name))


def _any_from_peft(names: Iterable[str]) -> bool:
    return any(lora_factor_of(name) or unwrapped_name(name) != plain_name(name) for name in names)


def _candidates(
    layout: Layout, named: list[tuple[str, Tensor]], simplified: Callable[[str], str]
) -> list[set[Tensor]]:
    """For each tensor of `layout`, those that have one of its names, but for a common prefix."""
    by_name: dict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in named:
        by_name[simplified(name)].add(tensor)
    known_as = [
        [simplified(n) for n in (name, *layout.aliases.get(name, ()))] for name in layout.names
    ]
    bare = {name for names in known_as for name in names}
    prefix = (added_prefix(by_name, bare) or "") if bare.isdisjoint(by_name) else ""
    return [set().union(*(by_name[prefix + name] for name in names)) for names in known_as]


def _without_idle_copies(named: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Keeps, of each of PEFT's saved modules, only the copy that runs."""
    copied = {unwrapped_name(name) for name, _ in named if saved_copy_of(name)}
    if not copied:
        return named
    adapters = {saved_copy_of(name) or lora_factor_of(name) for name, _ in named} - {None}
    rivals = {name for name, _ in named if unwrapped_name(name) in copied}
    if len(adapters) == 1:
        return [(n, tensor) for n, tensor in named if n not in rivals or saved_copy_of(n)]
    # Only the wrappers know which of several adapters is active.
    running: set[Tensor] = set()
    for module in _live_modules():
        with suppress(AttributeError):  # one that is half built
            if is_saved_module(module):
                running.update(module.get_submodule(running_copy(module)).parameters())
    return [(name, tensor) for name, tensor in named if name not in rivals or tensor in running]


def _tell_apart(digests: list[str], candidates: list[Tensor]) -> list[Tensor]:
    """Among tensors of one shape, the one for each digest; or nothing, if any is in doubt."""
    if not candidates[0].numel() or candidates[0].is_meta:
        return [] if candidates[0].numel() else candidates[: len(digests)]
    by_digest = defaultdict(list)
    for candidate in candidates:
        by_digest[digest(candidate)].append(candidate)
    certain = len(set(digests)) == len(digests) and all(len(by_digest[d]) == 1 for d in digests)
    return [by_digest[d][0] for d in digests] if certain else []


def _live_modules() -> Iterator[nn.Module]:
    return (module for module in gc.get_objects() if issubclass(type(module), nn.Module))


def _owners(params: list[Tensor]) -> list[list[tuple[str, Tensor]]]:
    """For each live module that holds any of these parameters, its names for them."""
    # A bare parameter has neither a name nor a link to its module, so only the garbage collector
    # can find the module. No plainer rule is as safe: values cannot tell apart fresh norm layers,
    # or anything in a cast or adapted model, and order would silently swap tensors of one shape
    # when they are regrouped, or when the subspace has the order of a checkpoint file.
    given = set(params)
    owners: list[list[tuple[str, Tensor]]] = []
    for module in _live_modules():
        with suppress(AttributeError):  # one that is half built
            named = module.named_parameters(remove_duplicate=False)
            owners.append([(name, param) for name, param in named if param in given])
    return [named for named in owners if named]


def _blame_by_name(layout: Layout, owners: list[list[tuple[str, Tensor]]]) -> None:
    """Refuses uncovered parameters under their names, which the remedy depends on."""
    for named in sorted(owners, key=len, reverse=True):
        try:
            match_named(layout, named, partial=True)
        except InputError:  # a part of the model, or something that holds it
            continue
        match_named(layout, named)
        return


def _match_by_owner(
    layout: Layout, params: list[Tensor], owners: list[list[tuple[str, Tensor]]]
) -> list[Tensor] | None:
    matches: dict[tuple[int, ...], list[Tensor]] = {}
    for named in owners:
        with suppress(InputError):  # a part of the model, or something that holds it
            match = match_named(layout, named)
            if not any(param.requires_grad for param in set(params).difference(match)):
                matches[tuple(map(id, match))] = match
    return matches.popitem()[1] if len(matches) == 1 else None
