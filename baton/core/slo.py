"""Latency targets, and the syntax of `--slo`: `ttft=1s,tpot=15ms`."""

import re
from dataclasses import dataclass
from math import inf
from typing import Self

from baton.core.errors import BatonError

_PART = re.compile(r"\s*(ttft|tpot)\s*[=:]\s*(\d*\.?\d+)\s*(ms|s)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Slo:
    """The latency targets that a request should meet. An infinite one is not set."""

    ttft_s: float = inf  # time to first token
    tpot_s: float = inf  # mean time per output token after the first

    @classmethod
    def parse(cls, text: str) -> Self:
        targets: dict[str, float] = {}
        for part in text.split(","):
            match = _PART.fullmatch(part)
            if not match or (name := f"{match[1].lower()}_s") in targets:
                raise BatonError(f"--slo has {part!r}; write it like ttft=1s,tpot=15ms, with units")
            targets[name] = float(match[2]) / (1000 if match[3].lower() == "ms" else 1)
            if not targets[name]:
                raise BatonError(f"--slo has {part!r}; a target must be above 0")
        return cls(**targets)

    def __str__(self) -> str:
        """Returns the targets as `--slo` takes them."""
        targets_s = {"ttft": self.ttft_s, "tpot": self.tpot_s}
        return ",".join(f"{name}={_duration(s)}" for name, s in targets_s.items() if s < inf)

    def is_met(self, ttft_s: float, tpot_s: float) -> bool:
        return ttft_s <= self.ttft_s and tpot_s <= self.tpot_s


def _duration(time_s: float) -> str:
    value, unit = (time_s, "s") if time_s >= 1 else (1000 * time_s, "ms")
    return f"{value:f}".rstrip("0").removesuffix(".") + unit
