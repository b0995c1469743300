"""Points in a device's stream of work, which another thread can wait for and time."""

import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Self

import torch


class DeviceEvent(ABC):
    """The point that the calling thread's work had reached when the mark was made."""

    @abstractmethod
    def ms_since(self, earlier: Self) -> float: ...

    # Work on the CPU is done by the time its call returns, which leaves these nothing to do.

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        return

    def wait_on_device(self) -> None:
        """Holds back the work that this thread queues next, and not the thread."""
        return


class CpuEvent(DeviceEvent):
    def __init__(self) -> None:
        self._time_s = time.perf_counter()

    def ms_since(self, earlier: Self) -> float:
        return (self._time_s - earlier._time_s) * 1e3


class CudaEvent(DeviceEvent):
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True, blocking=True)
        self._event.record(_current_stream())

    def ms_since(self, earlier: Self) -> float:
        self.wait()
        return float(earlier._event.elapsed_time(self._event))

    def is_reached(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()

    def wait_on_device(self) -> None:
        self._event.wait(_current_stream())


def _current_stream() -> torch.cuda.Stream:
    # With no index, torch first asks whether there is a GPU at all, which takes 100 us.
    return torch.cuda.current_stream(torch.cuda.current_device())


def record_event(device: torch.device) -> DeviceEvent:
    return CudaEvent() if device.type == "cuda" else CpuEvent()


class SideStream:
    """Within it, work is queued beside the model's and ahead of it. The CPU just does the work."""

    def __init__(self, device: torch.device) -> None:
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._context = torch.cuda.stream(stream) if stream else nullcontext()

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *_: object) -> None:
        self._context.__exit__(None, None, None)


def use_side_stream(device: torch.device) -> None:
    """Gives the calling thread a stream whose small kernels go ahead of the model's."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
