"""Counts a node's steps and times the least of them, so routers can tell what more it could take."""

from math import inf

from baton.engine.step import Step, StepTiming

_LONE_STEP_WEIGHT = 1 / 16


class Meter:
    def __init__(self) -> None:
        self.steps = 0
        self._lone_step_s = inf

    @property
    def lone_step_s(self) -> float:
        """What a step takes however small its batch is. 0 before the first."""
        return self._lone_step_s if self.steps else 0.0

    def count_step(self, step: Step, timing: StepTiming) -> None:
        is_lone = len(step.spans) == 1 and step.spans[0].size == 1
        self.count(timing.busy_s, timing.repeats, is_lone)

    def count(self, busy_s: float, steps: int, is_lone: bool) -> None:
        """Of steps that were alike. A lone one computes a single token."""
        step_s = busy_s / steps
        if is_lone and self.steps:
            self._lone_step_s += _LONE_STEP_WEIGHT * (step_s - self._lone_step_s)
        elif step_s < self._lone_step_s:
            self._lone_step_s = step_s
        self.steps += steps
