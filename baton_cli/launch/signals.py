"""Signal handling for a serving process: SIGTERM drains it, SIGINT and SIGHUP stop it at once."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def interruptible() -> Iterator[None]:
    """Wraps a whole command. Until `handle` is called, SIGTERM ends it quietly, as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        yield


def handle(drain: Callable[[], bool]) -> None:
    """Makes SIGTERM call `drain`, and the other signals cancel the calling task.

    If `drain` returns False there is nothing to wait for, and the task is cancelled too.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def stop() -> None:
        if not task.cancelling():  # a second Ctrl-C must not cut the clean-up short
            task.cancel()

    def terminate() -> None:
        if not drain():
            stop()

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        loop.add_signal_handler(signal.SIGHUP, stop)
