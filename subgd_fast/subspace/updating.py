"""What an extraction takes over from the saved subspace that it adds tasks to."""

from dataclasses import replace
from typing import Any

from ..checkpoints.alignment import Alignment
from ..checkpoints.names import plain_name
from ..errors import InputError, some_of
from .contents import Contents
from .planning import Options, inherited_options
from .subspace_file import SubspaceFile


def options_after(earlier: SubspaceFile, rank: int | None, given: dict[str, Any]) -> Options:
    """The options of an update. Those that are not given are the earlier subspace's."""
    contents, fixed = earlier.contents, dict[str, Any](form=earlier.form)
    inherited = inherited_options(contents, earlier.form, earlier.dtype)
    if contents.compression_loss is not None or (contents.per_tensor and earlier.form == "dense"):
        raise InputError(
            "Tasks cannot be added to a subspace that is compressed, or both dense and "
            "per-tensor. Extract it again from all checkpoints."
        )
    if given.get("form", "auto") not in ("auto", earlier.form):
        raise InputError(f"The subspace to update is {earlier.form}. Leave form as 'auto'.")
    if earlier.form == "factored":
        inherited["per_tensor"] = contents.per_tensor
        if given.get("method") == "sketch":  # the usual way to update; factors make it exact
            fixed["method"] = "auto"
    elif given.get("method", "auto") not in ("auto", "sketch"):
        raise InputError("Only the sketch can add tasks to a subspace. Leave method as 'auto'.")
    else:
        fixed["method"] = "sketch"
    return Options.of(earlier.asked_rank if rank is None else rank, inherited | given | fixed)


def in_order_of(contents: Contents, aligned: Alignment, may_grow: bool) -> Alignment:
    """Puts the tensors in the subspace's order. With `may_grow`, those that it lacks come last."""
    layout = contents.layout
    place = {
        alias: i
        for i, name in enumerate(aligned.names)
        for alias in (name, *aligned.aliases.get(name, ()))
    }
    order = [place.get(plain_name(name), -1) for name in layout.names]
    missing = [
        n
        for n, s, i in zip(layout.names, layout.shapes, order, strict=True)
        if i < 0 or aligned.base[i].shape != s
    ]
    more = sorted(set(range(len(aligned.names))).difference(order))
    added = [aligned.names[i] for i in more]
    if odd := missing + ([] if may_grow else added):
        raise InputError(
            f"The subspace to update and the checkpoints disagree about {some_of(odd)}. Use the "
            "base, --include and --exclude that it was made with."
        )
    order += more
    tasks = [[entries[i] for i in order] for entries in aligned.tasks]
    return replace(
        aligned,
        names=[*layout.names, *added],
        aliases=layout.aliases | {n: others for n, others in aligned.aliases.items() if n in added},
        base=[aligned.base[i] for i in order],
        tasks=tasks,
    )
