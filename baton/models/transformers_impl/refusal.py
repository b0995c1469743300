"""Turns whatever keeps a model from running through transformers into an error with a reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten

from baton.core.errors import BatonError

_MAX_DETAIL_CHARS = 300


class UnsupportedModelError(Exception):
    """Says why a model cannot run through transformers, in words that follow "because"."""


@contextmanager
def failing_as(reason: str) -> Iterator[None]:
    """Gives this reason for any exception from transformers' code, followed by its message."""
    try:
        yield
    except (UnsupportedModelError, BatonError):
        raise
    except Exception as error:
        if isinstance(error, ImportError):
            reason = "transformers needs another package for it"
        detail = shorten(f"{type(error).__name__}: {error}", _MAX_DETAIL_CHARS)
        raise UnsupportedModelError(f"{reason} ({detail})") from error


@contextmanager
def refusing(architecture: str, where: str = "") -> Iterator[None]:
    """Raises a `BatonError` that names the architecture, whatever goes wrong."""
    try:
        with failing_as("its modules do not take the calls that Baton's layers do"):
            yield
    except UnsupportedModelError as error:
        raise BatonError(
            f"{architecture} cannot run through transformers{where}, because {error}"
        ) from error
