"""What `--speculative-config` holds."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from baton.core.errors import BatonError


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["ngram"]
    num_speculative_tokens: int = Field(5, ge=1, le=32)
    # How many of a sequence's last tokens are looked for earlier in it.
    prompt_lookup_max: int = Field(4, ge=1, le=32)
    prompt_lookup_min: int = Field(2, ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"])
            raise BatonError(f"--speculative-config: {where}{first['msg']}") from error
