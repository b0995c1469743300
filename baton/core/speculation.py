"""Parses and validates `--speculative-config`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from baton.core.errors import BatonError

MAX_DRAFTS = 15  # with the token before them, they are a span that decode attention takes
# The most tokens in a step that has drafts. On a GPU, such a step is bound by reading the weights.
MAX_DRAFT_STEP_TOKENS = 128
NO_SPECULATION = '{"method": "none"}'  # the flag's text for a config of None

_DEFAULT_DRAFTS = {"ngram": 5, "mtp": 1}
_METHODS_WITH_A_MODEL = ("draft_model", "eagle3")


class SpeculativeConfig(BaseModel):
    """The method of speculative decoding and its options, under vLLM's names."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["ngram", "mtp", "draft_model", "eagle3", "none"]
    num_speculative_tokens: int = Field(
        default_factory=lambda given: _DEFAULT_DRAFTS.get(given.get("method", ""), 3), ge=1, le=32
    )
    # The draft model, for the methods that have one: a folder, or a name on Hugging Face.
    model: str | None = Field(None, min_length=1)
    revision: str | None = None
    # The lengths of the n-grams, at a sequence's end, that are looked for earlier in it.
    prompt_lookup_max: int = Field(4, ge=1, le=32)
    prompt_lookup_min: int = Field(2, ge=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        if self.method in _METHODS_WITH_A_MODEL and not self.model:
            raise ValueError(f"{self.method} needs the key model: a folder or a Hugging Face name")
        if self.method not in _METHODS_WITH_A_MODEL and (self.model or self.revision):
            raise ValueError(f"{self.method} has no draft model; leave out model and revision")
        return self

    @property
    def max_drafts(self) -> int:
        """The most drafts that one sequence gets in one step."""
        return min(self.num_speculative_tokens, MAX_DRAFTS)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns None for the method `none`."""
        try:
            config = cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"])
            problem = first["msg"].removeprefix("Value error, ")
            raise BatonError(f"--speculative-config: {where}{problem}") from error
        # Not in the validator: a config that is sent to a child process has every field set.
        for name in ("prompt_lookup_max", "prompt_lookup_min"):
            if name in config.model_fields_set and config.method != "ngram":
                raise BatonError(f"--speculative-config: {name} is only for ngram")
        return None if config.method == "none" else config

    def __str__(self) -> str:
        """Returns the config as `--speculative-config` takes it."""
        return self.model_dump_json(exclude_defaults=True)


def uses_mtp(config: SpeculativeConfig | None) -> bool:
    """Returns whether the model's MTP layer must be loaded, and its KV kept in the pool."""
    return config is not None and config.method == "mtp"
