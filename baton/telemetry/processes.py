"""Identifies processes on this host despite reused pids, kills them and waits for their exit."""

import os
import select
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from baton.core.node import ProcessId


def pid_scope() -> str:
    """Returns a string that is equal in two processes if they share a boot and a pid namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def identify_process(pid: int) -> ProcessId:
    """Returns the pid with its start time, which tells it from a later process with that pid."""
    started = psutil.Process(pid).create_time()
    if psutil.LINUX:  # both figures move when the clock is set, and their difference does not
        started = round(started - psutil.boot_time(), 2)
    return ProcessId(pid, started, pid_scope())


def kill(process: ProcessId) -> None:
    """Sends SIGKILL, unless the process has already exited."""
    with suppress(psutil.NoSuchProcess):
        if identify_process(process.pid) == process:
            psutil.Process(process.pid).kill()


def wait_for_exit(process: ProcessId) -> None:
    """Returns once the process can run no more code, even if nobody has reaped it yet."""
    assert process.scope == pid_scope(), "a process elsewhere cannot be seen to exit"
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        try:
            descriptor = os.pidfd_open(process.pid)
        except (AttributeError, OSError):  # not Linux, an old one, or the process is gone
            if identify_process(process.pid) == process:
                psutil.Process(process.pid).wait()
            return
        try:
            if identify_process(process.pid) == process:
                poll = select.poll()
                poll.register(descriptor, select.POLLIN)
                poll.poll()
        finally:
            os.close(descriptor)
