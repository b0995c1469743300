"""The fields that ask for structured output: OpenAI's, vLLM's, and vLLM's older `guided_` ones."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from baton.core.errors import RequestError
from router.api.body import JsonObject, Schema
from router.api.openai.schemas.common import ObjectOrText
from router.inputs.request import Constraint, ConstraintKind

_Choices = Annotated[list[str], Field(fail_fast=True)]
_ANY_OBJECT = {"type": "object"}


class NamedSchema(Schema):
    """The `json_schema` of a `response_format`. Its name and description are ignored."""

    definition: JsonObject = Field(default_factory=dict, alias="schema")


class ResponseFormat(Schema):
    """OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    # Of a structural tag. The grammar's builder checks them.
    structures: object = None
    triggers: object = None


class StructuredOutputs(Schema, extra="forbid"):
    """vLLM's way to constrain the answer. Unknown fields are refused, since any would change it."""

    json_schema: ObjectOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    structural_tag: ObjectOrText | None = None
    disable_fallback: bool = False  # there is no other back end to fall back on
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class StructuredOutputFields(Schema):
    """The fields of a body that can constrain the answer. At most one may be used."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: ObjectOrText | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    structural_tag: ObjectOrText | None = None

    def to_constraint(self) -> Constraint | None:
        if self.model_fields_set.isdisjoint(_FIELDS):
            return None
        given = [each for each in self._constraints() if each.value is not None]
        if len(given) > 1:
            first, last = given[0].field, given[-1].field
            raise RequestError(f"give only one of {first} and {last}", param=last)
        return given[0] if given else None

    def _constraints(self) -> Iterator[Constraint]:
        """Yields a constraint for each field. Its value is None if the field is absent."""
        json_schema, regex = ConstraintKind.JSON_SCHEMA, ConstraintKind.REGEX
        choice, grammar = ConstraintKind.CHOICE, ConstraintKind.GRAMMAR
        tag = ConstraintKind.STRUCTURAL_TAG
        if (response_format := self.response_format) and response_format.type == "json_object":
            yield Constraint(json_schema, _ANY_OBJECT, "response_format")
        elif response_format and response_format.type == "json_schema":
            if response_format.json_schema is None:
                field = "response_format.json_schema"
                raise RequestError(f"{field} is required with that type", param=field)
            yield Constraint(json_schema, response_format.json_schema.definition, "response_format")
        elif response_format and response_format.type == "structural_tag":
            value = {"structures": response_format.structures, "triggers": response_format.triggers}
            yield Constraint(tag, value, "response_format")
        if outputs := self.structured_outputs:
            any_object = _ANY_OBJECT if outputs.json_object else None
            yield Constraint(json_schema, outputs.json_schema, "structured_outputs.json")
            yield Constraint(json_schema, any_object, "structured_outputs.json_object")
            yield Constraint(regex, outputs.regex, "structured_outputs.regex")
            yield Constraint(choice, outputs.choice, "structured_outputs.choice")
            yield Constraint(grammar, outputs.grammar, "structured_outputs.grammar")
            yield Constraint(tag, outputs.structural_tag, "structured_outputs.structural_tag")
        yield Constraint(json_schema, self.guided_json, "guided_json")
        yield Constraint(regex, self.guided_regex, "guided_regex")
        yield Constraint(choice, self.guided_choice, "guided_choice")
        yield Constraint(grammar, self.guided_grammar, "guided_grammar")
        yield Constraint(tag, self.structural_tag, "structural_tag")


_FIELDS = frozenset(StructuredOutputFields.model_fields)
