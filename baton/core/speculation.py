"""What `--speculative-config` holds."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from baton.core.errors import BatonError

MAX_DRAFTS = 32


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["ngram", "mtp"]
    num_speculative_tokens: int = Field(
        default_factory=lambda given: 1 if given.get("method") == "mtp" else 5, ge=1, le=MAX_DRAFTS
    )
    # How many of a sequence's last tokens are looked for earlier in it.
    prompt_lookup_max: int = Field(4, ge=1, le=32)
    prompt_lookup_min: int = Field(2, ge=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        for name in ("prompt_lookup_max", "prompt_lookup_min"):
            if name in self.model_fields_set and self.method != "ngram":
                raise ValueError(f"{name} is only for ngram")
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"])
            raise BatonError(f"--speculative-config: {where}{first['msg']}") from error


def uses_mtp(text: str | None) -> bool:
    """Whether this value of the flag needs the model's prediction layer, and a pool with its KV."""
    return text is not None and SpeculativeConfig.parse(text).method == "mtp"
