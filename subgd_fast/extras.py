"""Which extra brings a package that a plain install lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import SubGDError


class MissingExtraError(SubGDError, ImportError):
    """A package of an optional extra is not installed."""


@contextmanager
def needing(extra: str | None) -> Iterator[None]:
    """Turns the failed import of another project's package into one line that says what to do."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "subgd_fast").partition(".")[0]
        if extra is None or package == "subgd_fast":
            raise
        raise MissingExtraError(
            f"This needs {package}, which is not installed. Run: pip install 'subgd_fast[{extra}]'",
            name=package,
        ) from None
