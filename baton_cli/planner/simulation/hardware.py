"""The hardware to simulate: built in, or measured by `baton bench roofline`."""

import json
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from baton.core.errors import BatonError
from baton.core.settings import Device, DType

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    """A device's memory and peak rates, whichever model runs on it."""

    device: Device
    device_name: str
    dtype: DType  # of the matrix products that were timed
    memory_bytes: int
    read_bytes_per_s: float
    flops_per_s: float


# Measured by `baton bench roofline`. The H200's matrix rate is taken to be the H100's.
BUILT_IN = {
    "h100": Hardware(Device.CUDA, "H100", DType.BFLOAT16, 81_559 << 20, 3151e9, 724e12),
    "h200": Hardware(Device.CUDA, "H200", DType.BFLOAT16, 143_771 << 20, 4450e9, 724e12),
}


def find_hardware(name: str) -> Hardware:
    """Returns the built-in hardware of this name, or reads the file at this path."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    if not (path := Path(name).expanduser()).exists():
        raise BatonError(
            f"--hardware is {name!r}; give {', '.join(BUILT_IN)}, or a file with the output of "
            "baton bench roofline --json"
        )
    return read_roofline(path, Hardware)


def read_roofline(path: Path, kind: type[T]) -> T:
    """Reads the fields of a dataclass from the output of `baton bench roofline --json`."""
    try:
        parsed = TypeAdapter(kind).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        reason = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = ": ".join(map(str, (*first["loc"], first["msg"])))
        raise BatonError(
            f"{path} is not the output of baton bench roofline --json ({reason})"
        ) from error
    for name, value in vars(parsed).items():
        is_absent = value == 0 == getattr(kind, name, None)  # the field defaults to 0
        if isinstance(value, int | float) and not (0 < value < inf or is_absent):
            raise BatonError(f"{path} has {name} {value}; it must be above 0")
    return parsed
