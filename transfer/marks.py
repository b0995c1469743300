"""Points in a device's stream of work, which another thread can wait for and time."""

import time
from abc import ABC, abstractmethod
from typing import Self

import torch


class Mark(ABC):
    """The point that the calling thread's work had reached when the mark was made."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def ms_since(self, earlier: Self) -> float: ...


class HostMark(Mark):
    def __init__(self) -> None:
        self._time_s = time.perf_counter()

    def wait(self) -> None:
        """Work on the CPU is done by the time its call returns."""

    def ms_since(self, earlier: Self) -> float:
        return (self._time_s - earlier._time_s) * 1e3


class CudaMark(Mark):
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True, blocking=True)
        self._event.record()

    def wait(self) -> None:
        self._event.synchronize()

    def ms_since(self, earlier: Self) -> float:
        self.wait()
        return float(earlier._event.elapsed_time(self._event))
