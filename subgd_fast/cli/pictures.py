"""Writing matplotlib figures."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ..errors import InputError
from ..files import atomic_write, check_destination


def check_picture_path(path: str) -> str:
    """Returns the format that the name asks for."""
    check_destination(path)
    kind = Path(path).suffix[1:].lower()
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"Cannot tell a picture format from {path}. End it in .png, .svg or .pdf.")
    return kind


def save_picture(figure: Figure, path: str) -> None:
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=check_picture_path(path), dpi=110)
