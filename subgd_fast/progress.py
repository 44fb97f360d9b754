"""Progress bars, on standard error."""

from typing import Any


def progress_bar(description: str, total: int, unit: str, show: bool | None) -> Any:
    """`show=None` shows it only on a terminal or in a notebook."""
    from tqdm.auto import tqdm

    disable = None if show is None else not show
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=True, disable=disable, leave=False
    )
