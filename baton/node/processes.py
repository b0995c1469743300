"""Sees another process on this host exit."""

import os
import select
from contextlib import suppress

import psutil

from baton.core.node import ProcessId


def identify(pid: int) -> ProcessId:
    started = psutil.Process(pid).create_time()
    # On Linux both figures move when the clock is set, and their difference does not.
    return ProcessId(pid, round(started - psutil.boot_time(), 2) if psutil.LINUX else started)


def wait_for_exit(process: ProcessId) -> None:
    """Returns once the process can run no more code, even if nobody has reaped it yet."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        try:
            descriptor = os.pidfd_open(process.pid)
        except (AttributeError, OSError):  # not Linux, an old one, or the process is gone
            if identify(process.pid) == process:
                psutil.Process(process.pid).wait()
            return
        try:
            if identify(process.pid) == process:
                poll = select.poll()
                poll.register(descriptor, select.POLLIN)
                poll.poll()
        finally:
            os.close(descriptor)
