"""Reads a tool's parameters from its schema, for formats that write each argument by itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from router.inputs.json_schemas import ANNOTATIONS, JsonSchema, resolved
from router.outputs.parsers.call_parser import OTHER_PARAMETERS
from router.outputs.parsers.tool_calls import to_json
from router.outputs.parsers.values import ALL_TYPES, json_type

_TEXT_KEYWORDS = ANNOTATIONS | {"type", "enum", "const", "minLength", "maxLength"}
_MAX_BRANCHES = 256  # of one parameter's unions, which can refer to themselves


@dataclass(frozen=True)
class Parameter:
    """One parameter. Its `branches` are the schemas of its union, or its one schema."""

    name: str  # or `OTHER_PARAMETERS`
    schema: JsonSchema
    branches: list[JsonSchema]
    is_required: bool

    @property
    def types(self) -> frozenset[str]:
        return frozenset(name for branch in self.branches for name in _types(branch))

    @property
    def is_text(self) -> bool:
        """Whether a grammar can enforce it without quotes: as a plain string, or null."""
        is_plain = all(branch.keys() <= _TEXT_KEYWORDS for branch in self.branches)
        is_free = self.schema.keys() <= ANNOTATIONS
        return is_free or (is_plain and self.types - {"null"} == {"string"})

    @property
    def literal_types(self) -> frozenset[str]:
        """The types that the parser reads as literals when the value is in tags."""
        return self.types - {"string"} if self.is_text else self.types


def parameters_of(schema: JsonSchema) -> list[Parameter]:
    """Returns the listed parameters. If there is no list, one entry stands for any parameter."""
    top = resolved(schema, schema)
    listed, required = top.get("properties"), top.get("required")
    members = dict(listed) if isinstance(listed, Mapping) else {}
    names = (
        [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    )
    others = top.get("additionalProperties", listed is None)
    members |= {name: others or {} for name in names if name not in members}
    members.pop(OTHER_PARAMETERS, None)  # no format can write an empty name
    if not members:
        members[OTHER_PARAMETERS] = others
    required_names = set(names)
    return [
        Parameter(name, own, _branches(own, schema), name in required_names)
        for name, member in members.items()
        if member is not False
        for own in [member if isinstance(member, Mapping) else {}]
    ]


def _branches(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema]:
    branches, waiting = [], [schema]
    for _ in range(_MAX_BRANCHES):
        node = resolved(waiting.pop(), root)
        union = node.get("anyOf") or node.get("oneOf")
        if isinstance(union, list) and len(node.keys() - ANNOTATIONS - {"discriminator"}) == 1:
            waiting += [each for each in union if each is not False]
        else:
            branches.append(node)
        if not waiting:
            return branches
    return [{"allOf": [schema]}]


def _types(schema: JsonSchema) -> frozenset[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return frozenset(json_type(to_json(value)) for value in values)
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    known = {"number" if name == "integer" else name for name in names if isinstance(name, str)}
    return frozenset(known & ALL_TYPES) or ALL_TYPES
