"""A handler for sandbox processes that does what a library might on a bad input.

Run as a module, it owns a sandbox process that writes its pid to the given FIFO and spins.
"""

import ctypes
import os
import sys

from baton.core.errors import RequestError
from baton.sandbox.fork_server import set_current_field
from baton.sandbox.process import ForkServer
from baton.sandbox.protocol import CallBudget


class Misbehaving:
    def __init__(self, greeting: str) -> None:
        self._greeting = greeting

    def greet(self, name: str) -> tuple[str, int]:
        return f"{self._greeting} {name}", os.getpid()

    def do(self, what: str) -> bytes:
        set_current_field("culprit")
        match what:
            case "spin":
                sum(range(1 << 62))  # in native code, which no Python signal handler interrupts
            case "allocate":
                return bytes(1 << 30)
            case "crash":
                ctypes.string_at(0)
            case "return much":
                return bytes(81 << 20)
        raise RequestError("x" * 10**6, param="culprit")

    def write_pid_and_spin(self, fifo: str) -> None:
        with open(fifo, "w") as pipe:  # it closes when this process dies
            print(os.getpid(), file=pipe, flush=True)
            self.do("spin")


if __name__ == "__main__":
    from tests.support.misbehaving import Misbehaving as Importable  # not `__main__.Misbehaving`

    process = ForkServer(Importable, "").fork()
    process.begin(CallBudget(10_000, 1 << 28), Importable.write_pid_and_spin, sys.argv[1])()
