"""Counts and times a node's steps, so that routers can tell how much more it could take."""

from math import inf

from baton.engine.step import Step, StepTiming

_LONE_STEP_WEIGHT = 1 / 16


class StepStats:
    def __init__(self) -> None:
        self.steps = 0
        self.working_s = 0.0
        self._single_token_step_s = inf
        self._has_rested = True

    @property
    def single_token_step_s(self) -> float:
        """What a step takes however small its batch is. 0 before the first."""
        return self._single_token_step_s if self.steps else 0.0

    def rest(self) -> None:
        """The node has no step to launch."""
        self._has_rested = True

    def count_step(self, step: Step, timing: StepTiming) -> None:
        """Between steps in a row, the time that its device waits for its host is work too."""
        is_single_token = len(step.spans) == 1 and step.spans[0].size == 1
        waited_s, self._has_rested = 0.0 if self._has_rested else timing.idle_s, False
        self.record(timing.busy_s + waited_s, is_single_token)

    def record(self, working_s: float, is_single_token: bool) -> None:
        """Counts one step that took `working_s`."""
        if is_single_token and self.steps:
            self._single_token_step_s += _LONE_STEP_WEIGHT * (working_s - self._single_token_step_s)
        elif working_s < self._single_token_step_s:
            self._single_token_step_s = working_s
        self.steps += 1
        self.working_s += working_s
