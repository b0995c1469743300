"""The two ways in which a transfer fails."""

from collections.abc import Callable


class TransferError(Exception):
    """A pool cannot be reached, and no write to it can land unless its owner lets it."""


class TransferTimeoutError(TransferError):
    """Writes have passed their deadline and may still land."""

    def __init__(self, message: str, wait: Callable[[], object]) -> None:
        super().__init__(message)
        self.wait = wait  # returns when they no longer can, which may be never
