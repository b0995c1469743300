"""The bodies of the routes that a trainer calls."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from baton.core.weight_updates import WeightTransportKind
from router.api.body import MAX_ID_CHARACTERS, Body, Schema
from router.control.cluster_control import TIMEOUT_S, PauseMode
from router.control.weight_updates import UpdateOptions

MAX_REQUEST_IDS = 65_536
MAX_TENSORS = 200_000
_MAX_DIMENSIONS = 16

_Size = Annotated[int, Field(ge=0, lt=1 << 63)]
_Names = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
_Ids = Annotated[list[str], Field(max_length=MAX_REQUEST_IDS, fail_fast=True), _Names]


class ChangeBody(Body):
    # A misspelt field must not turn "abort these" into "abort all".
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    timeout_s: float = Field(TIMEOUT_S, gt=0)


class PauseBody(ChangeBody):
    mode: PauseMode = PauseMode.ABORT


class SleepBody(ChangeBody):
    level: int = Field(1, ge=1, le=2)


class WakeBody(ChangeBody):
    tags: Annotated[list[Literal["weights", "kv_cache"]], _Names] = Field([], max_length=16)


class AbortBody(ChangeBody):
    request_ids: _Ids | None = None
    req_ids: _Ids | None = None  # FastDeploy's name
    abort_all: bool | None = None


class SchedulerBody(Body):
    reset: bool = False


class UpdateBody(PauseBody):
    version: str | None = Field(None, min_length=1, max_length=MAX_ID_CHARACTERS)

    @property
    def terms(self) -> UpdateOptions:
        return UpdateOptions(self.version, self.mode, self.timeout_s)


class FolderBody(UpdateBody):
    path: str = Field(min_length=1)


class TensorPart(Schema):
    name: str
    shape: tuple[_Size, ...] = Field(max_length=_MAX_DIMENSIONS)
    dtype: str


class ConduitPart(Schema):
    kind: WeightTransportKind
    address: str = Field(min_length=1)
    size_bytes: _Size


class BeginBody(UpdateBody):
    tensors: list[TensorPart] = Field(max_length=MAX_TENSORS, fail_fast=True)
    conduit: ConduitPart


class SlicePart(Schema):
    name: str
    first_row: _Size
    rows: _Size
    offset: _Size


class BucketBody(Body):
    slices: list[SlicePart] = Field(max_length=MAX_TENSORS, fail_fast=True)
    size_bytes: _Size
