"""Events in a device's stream of work, which another thread can wait for and time."""

import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Self

import torch


class DeviceEvent(ABC):
    """A point in the work that a thread has queued on its device, like a CUDA event."""

    @abstractmethod
    def ms_since(self, earlier: Self) -> float: ...

    # These defaults suit the CPU, where work is done by the time its call returns.

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        return

    def wait_on_device(self) -> None:
        """Makes the work that this thread queues next wait for the event. It does not block."""
        return


class CpuEvent(DeviceEvent):
    """An event on the CPU, which is reached as soon as it is recorded."""

    def __init__(self) -> None:
        self._time_s = time.perf_counter()

    def ms_since(self, earlier: Self) -> float:
        return (self._time_s - earlier._time_s) * 1e3


class CudaEvent(DeviceEvent):
    """An event in the calling thread's current CUDA stream."""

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
    """Records an event after the work that the calling thread has queued so far."""
    return CudaEvent() if device.type == "cuda" else CpuEvent()


class SideStream:
    """A context in which work goes to a high-priority stream. On the CPU it changes nothing."""

    def __init__(self, device: torch.device) -> None:
        stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._context = torch.cuda.stream(stream) if stream else nullcontext()

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *_: object) -> None:
        self._context.__exit__(None, None, None)


def use_side_stream(device: torch.device) -> None:
    """Gives the calling thread a high-priority stream, whose kernels go ahead of the model's."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
