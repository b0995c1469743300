"""A handler for worker processes that does what a library might on a bad input."""

import ctypes
import os

from baton.core.errors import RequestError
from baton.sandbox.fork_server import set_current_field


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

    def tell_and_spin(self, fifo: str) -> None:
        with open(fifo, "w") as told:  # it closes when this process dies
            print(os.getpid(), file=told, flush=True)
            self.do("spin")
