"""Finds a subspace's tensors among a model's parameters, by name or value, never by order."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from torch import Tensor, nn

from ..checkpoints.names import IF_RENAMED, added_prefix, plain_name
from ..errors import InputError, some_of, warn
from .layout import Layout, digest

_WRONG_MODEL = "Use a subspace that was learned for this model"


def match_named(
    layout: Layout, named: Iterable[tuple[str, Tensor]], *, partial: bool = False
) -> list[Tensor]:
    """The tensors of `layout`, in its order. Tied tensors may come under all their names.

    Trainable parameters that the layout leaves out are refused, unless `partial` is true.
    """
    named = list(named)
    exact: dict[str, set[Tensor]] = defaultdict(set)
    plain: dict[str, set[Tensor]] = defaultdict(set)
    for name, tensor in named:
        exact[name].add(tensor)
        plain[plain_name(name)].add(tensor)
    if all(name in exact for name in layout.names):
        found = [exact[name] for name in layout.names]
    else:
        known_as = [[name, *layout.aliases.get(name, ())] for name in layout.names]
        bare = {plain_name(name) for names in known_as for name in names}
        prefix = (added_prefix(plain, bare) or "") if bare.isdisjoint(plain) else ""
        found = [
            set().union(*(plain[prefix + plain_name(name)] for name in names)) for names in known_as
        ]

    if missing := [name for name, some in zip(layout.names, found, strict=True) if not some]:
        has_others = not set().union(*found).issuperset(tensor for _, tensor in named)
        raise InputError(
            f"The subspace covers {some_of(missing)}, which the model's parameters do not include. "
            f"{_WRONG_MODEL}, and pass all of model.named_parameters(), frozen ones too. Buffers "
            f"must be excluded when it is extracted.{IF_RENAMED if has_others else ''}"
        )
    matched: dict[Tensor, str] = {}
    for name, shape, (tensor, *others) in zip(layout.names, layout.shapes, found, strict=True):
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
        check_uncovered([(name, tensor) for name, tensor in named if tensor not in matched])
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

    if len(matched) < len(layout.names):
        owners = _owners(params)
        if (named := _match_by_owner(layout, params, owners)) is not None:
            return named
        if not owners:  # no name can contradict a shape that only one tensor has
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


def check_uncovered(uncovered: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses trainable parameters outside the subspace, since no step would ever move them."""
    if names := [name for name, tensor in uncovered if tensor.requires_grad and tensor.numel()]:
        raise InputError(
            f"The subspace does not cover the trainable parameters {some_of(names)}. "
            f"{_WRONG_MODEL}, or freeze them with requires_grad_(False)."
        )


def warn_if_not_base(digests: Sequence[str], tensors: Sequence[Tensor]) -> None:
    if any(not t.is_meta and digest(t) != d for d, t in zip(digests, tensors, strict=True)):
        warn(
            "The model's weights are not those that the subspace was learned from. That is "
            "expected after a cast or an earlier adaptation; otherwise load the base weights first."
        )


def _tell_apart(digests: list[str], candidates: list[Tensor]) -> list[Tensor]:
    """Among tensors of one shape, the one for each digest; or nothing, if any is in doubt."""
    if not candidates[0].numel() or candidates[0].is_meta:
        return [] if candidates[0].numel() else candidates[: len(digests)]
    by_digest = defaultdict(list)
    for candidate in candidates:
        by_digest[digest(candidate)].append(candidate)
    certain = len(set(digests)) == len(digests) and all(len(by_digest[d]) == 1 for d in digests)
    return [by_digest[d][0] for d in digests] if certain else []


def _owners(params: list[Tensor]) -> list[list[tuple[str, Tensor]]]:
    """For each live module that holds any of these parameters, its names for them."""
    # A bare parameter has neither a name nor a link to its module, so only the garbage collector
    # can find the module. No plainer rule is as safe: values cannot tell apart fresh norm layers,
    # or anything in a cast or adapted model, and order would silently swap tensors of one shape
    # when they are regrouped, or when the subspace has the order of a checkpoint file.
    given, owners = set(params), []
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module):
            with suppress(AttributeError):  # one that is half built
                named = module.named_parameters(remove_duplicate=False)
                owners.append([(name, param) for name, param in named if param in given])
    return [named for named in owners if named]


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
