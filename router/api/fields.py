"""The fields that are the same in every protocol, with their bounds."""

from typing import Annotated, Any

from pydantic import Field

from baton.core.request import REPETITION_PENALTIES
from router.api.body import Schema
from router.api.limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from router.inputs.request import SamplingOptions

Priority = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
ReasoningBudget = Annotated[int, Field(ge=0, lt=1 << 31)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[^\p{C}\p{Z}]+( [^\p{C}\p{Z}]+)*$", max_length=256)]


class SamplingFields(Schema):
    """The sampling fields of every generating route. For one that is None, the model's applies."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=REPETITION_PENALTIES[0], le=REPETITION_PENALTIES[1]
    )
    ignore_eos: bool = False

    def _sampling_with(self, **others: Any) -> SamplingOptions:
        """Returns these fields, together with the options that only this protocol has."""
        return SamplingOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            ignore_eos=self.ignore_eos,
            **others,
        )
