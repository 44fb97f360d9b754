"""Plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is set to the left, the others to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def facts(pairs: dict[str, object]) -> str:
    """Formats names and their values, one pair to a line."""
    width = max(map(len, pairs))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in pairs.items())


def form_of(report: Mapping[str, Any]) -> str:
    """How a subspace keeps its basis, in words."""
    form, loss = report["form"] + ", per tensor" * report["per_tensor"], report["compression_loss"]
    return form if loss is None else f"{form}, compressed at a loss of {loss:.1%} of the energy"
