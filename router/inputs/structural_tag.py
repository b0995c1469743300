"""vLLM's `structural_tag`: free text, in which a trigger starts JSON between two tags."""

import json
import re
from collections.abc import Callable, Mapping

from pydantic import BaseModel, Field, ValidationError

from baton.core.errors import RequestError
from router.inputs.json_schemas import JsonSchema


class _Structure(BaseModel):
    begin: str
    definition: dict[str, object] = Field(default_factory=dict, alias="schema")
    end: str


class _StructuralTag(BaseModel):
    structures: list[_Structure] = Field(min_length=1, fail_fast=True)
    triggers: list[str] = Field(min_length=1, fail_fast=True)


def structural_tag_lark(
    value: Mapping[str, object] | str,
    special_ids: Mapping[str, int],
    json_rule: Callable[[JsonSchema], str],
    field: str,
) -> str:
    """Returns the Lark grammar. Text never matches a token in `special_ids`, so those go by id."""
    tag = _parse(value, field)
    longest_first = sorted(special_ids, key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def literal(text: str) -> str:
        pieces = filter(None, special.split(text))
        return " ".join(
            f"<[{special_ids[piece]}]>" if piece in special_ids else _quoted(piece)
            for piece in pieces
        )

    rules, branches = ["TEXT: /(?s:.*)/"], []
    for index, structure in enumerate(tag.structures):
        rules.append(f"json_{index}: {json_rule(structure.definition)}")
    for number, trigger in enumerate(tag.triggers):
        rules.append(f"trigger_{number}[lazy]: TEXT {_quoted(trigger)}")
        for index, structure in enumerate(tag.structures):
            if not (begin := structure.begin).startswith(trigger):
                continue
            rest = f"json_{index} {literal(structure.end)}"
            branches.append(f"trigger_{number} {literal(begin.removeprefix(trigger))} {rest}")
            # The model more likely writes a special token in the trigger as that one token.
            if (token := special.search(begin)) and token.start() < len(trigger):
                before, name = begin[: token.start()], f"BEFORE_{number}_{index}"
                rules.append(f"{name}: TEXT {_quoted(before) if before else ''}")
                head = name if before else f"{name}?"
                branches.append(f"{head} {literal(begin[token.start() :])} {rest}")
    return "\n".join([f"start: ({' | '.join(branches)})* TEXT?", *rules])


def _parse(value: Mapping[str, object] | str, field: str) -> _StructuralTag:
    try:
        if isinstance(value, str):
            tag = _StructuralTag.model_validate_json(value)
        else:
            tag = _StructuralTag.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join([field, *map(str, first["loc"])])
        raise RequestError(
            f"{place}: {first['msg']}; give `triggers`, and `structures` that each have `begin`, "
            "`schema` and `end`",
            param=field,
        ) from error
    for trigger in tag.triggers:
        if not (trigger and any(each.begin.startswith(trigger) for each in tag.structures)):
            reason = f"the trigger {trigger!r} starts no structure's begin; remove it"
            raise RequestError(f"{field}: {reason}", param=field)
    for structure in tag.structures:
        if not structure.begin.startswith(tuple(tag.triggers)):
            reason = f"the begin {structure.begin!r} starts with no trigger; add one"
            raise RequestError(f"{field}: {reason}", param=field)
    return tag


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
