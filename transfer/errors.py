"""The two ways in which a transfer fails."""

from collections.abc import Callable


class TransferError(Exception):
    """A transfer failed. None of its writes can still land, unless the pool's owner allows it."""


class TransferTimeoutError(TransferError):
    """A transfer's writes have passed their deadline, and may still land."""

    def __init__(self, message: str, wait: Callable[[], object]) -> None:
        super().__init__(message)
        self.wait = wait  # blocks until the writes can no longer land, which may be never
