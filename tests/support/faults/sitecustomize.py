"""On PYTHONPATH, this lets a test stop a rank at a chosen step of the hand-off.

The first rank to come to a step whose name is a file in $STOP_AT removes it, and stops itself.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def stop_before(kind, method, step, when=lambda *_: True):
    original = getattr(kind, method)

    def wrapper(self, *arguments):
        with suppress(FileNotFoundError):
            if when(*arguments):
                Path(os.environ["STOP_AT"], step).unlink()
                signal.raise_signal(signal.SIGSTOP)
        return original(self, *arguments)

    setattr(kind, method, wrapper)


if "baton_cli.children.rank" in sys.orig_argv:
    from baton.node import machine
    from decode_node.role import DecodeRole
    from prefill_node.role import PrefillRole
    from transfer.sender import Job

    # Else the kernel hangs up on a stopped rank when its front dies, and it cannot outlive that.
    os.setpgid(0, os.getppid())
    os.setsid()
    Job.last_written = lambda self, layer: layer  # one at a time, so that there is a middle
    stop_before(PrefillRole, "_take", "granted")
    stop_before(Job, "written", "mid-transfer", when=lambda layer: layer == 1)
    stop_before(PrefillRole, "_shipped", "landed")
    stop_before(DecodeRole, "_commit", "committed")
    machine.QUARANTINE_LIMIT_S = float(os.environ.get("QUARANTINE_S", machine.QUARANTINE_LIMIT_S))
