"""Progress bars, on standard error."""

from typing import Any


def progress_bar(description: str, total: int, unit: str, show: bool | None) -> Any:
    """`show=None` shows it only on a terminal or in a notebook, and after a second."""
    from tqdm.auto import tqdm

    disable = None if show is None else not show
    look: dict[str, Any] = {"unit": unit, "unit_scale": total >= 1000, "leave": False}
    return tqdm(desc=description, total=total, disable=disable, delay=0 if show else 1, **look)
