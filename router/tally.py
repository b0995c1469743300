"""What the metrics need from the path that every token takes."""

from collections import Counter

from baton.telemetry.metrics import Histogram


class Tally:
    """A step's tokens come together, and most of them after the same gap, so they count as one."""

    def __init__(self) -> None:
        self.replays = 0
        self.between_tokens = Histogram()
        self.now_s = 0.0  # when the tokens in hand came
        self.previous_s: list[float | None] = []  # for each, when the one before it came

    def settle(self) -> None:
        if self.previous_s:
            for previous_s, tokens in Counter(self.previous_s).items():
                if previous_s is not None:
                    self.between_tokens.observe(self.now_s - previous_s, tokens)
            self.previous_s.clear()
