"""Rewrites JSON schemas, as pydantic and zod write them, into what llguidance can enforce.

A rewritten schema allows no value that the original forbids, unless it is asked to be lenient.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

JsonSchema = Mapping[str, Any]

# The keywords that limit no value.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$defs", "definitions"}
)

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames", "not")
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_LARGEST_BOUND = 9 * 10**18  # llguidance refuses the limits of int64 and of a double
_ROOT = "#/$defs/root"

_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_CLASS_PART = re.compile(r"\\[dswDSW]-|-\\[dswDSW]|\\.|[\[&~]", re.DOTALL)
_LEADING_LOOK_AHEAD = re.compile(r"\^\(\?=((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\)")
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # how zod's pattern for an e-mail address starts
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)"  # and how its pattern for a duration does
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


def enforceable(schema: JsonSchema, *, is_lenient: bool = False) -> JsonSchema:
    """Returns the rewritten schema. If `is_lenient`, it drops patterns that cannot be enforced."""

    def rewrite(node: dict[str, Any]) -> object:
        if node.get("not") in ({}, True):  # zod's `never`, and its `undefined` in a union
            return False
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        _narrow_bounds(node)
        _rewrite_union(node)
        _rewrite_pattern(node)
        if is_lenient and _has_bad_pattern(node):
            del node["pattern"]
        _rewrite_property_names(node, schema)
        return node

    rewritten = _transform(schema, rewrite)
    return rewritten if isinstance(rewritten, dict) else {"allOf": [rewritten]}


def standalone(part: JsonSchema, root: JsonSchema) -> JsonSchema:
    """Returns a part of `root` as a schema of its own, whose references still resolve."""
    if '"$ref"' not in json.dumps(part):
        return part
    return {**relocated(part, _ROOT), "$defs": {"root": relocated(root, _ROOT)}}


def relocated(schema: JsonSchema, pointer: str) -> JsonSchema:
    """Returns the schema with the references that it needs if its root is at `pointer`."""

    def move(node: dict[str, Any]) -> object:
        node.pop("$id", None)
        if isinstance(target := node.get("$ref"), str) and re.match("#(/|$)", target):
            node["$ref"] = pointer + target[1:]
        return node

    moved: JsonSchema = _transform(schema, move)
    return moved


def resolved(schema: object, root: JsonSchema) -> JsonSchema:
    """Follows references, and an `allOf` of one. What cannot be followed is left in place."""
    node = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(16):  # references can form a cycle
        key, target = "$ref", _target(node.get("$ref"), root)
        if target is None and isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            key, target = "allOf", parts[0]
        if not isinstance(target, Mapping):
            break
        del node[key]
        node = {**target, **node}
    return node


def _target(reference: object, root: JsonSchema) -> object:
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, Mapping):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _transform(schema: Any, change: Callable[[dict[str, Any]], object]) -> Any:
    """Applies `change` to a copy of every subschema, the innermost first."""
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            node[key] = [_transform(item, change) for item in value]
        elif key in _MAPS and isinstance(value, Mapping):
            node[key] = {name: _transform(item, change) for name, item in value.items()}
        elif key in _ONE_SCHEMA:
            node[key] = _transform(value, change)
    return change(node)


def _narrow_bounds(node: dict[str, Any]) -> None:
    for key in ("maximum", "exclusiveMaximum"):
        if isinstance(bound := node.get(key), int | float) and bound > _LARGEST_BOUND:
            node[key] = _LARGEST_BOUND
    for key in ("minimum", "exclusiveMinimum"):
        if isinstance(bound := node.get(key), int | float) and bound < -_LARGEST_BOUND:
            node[key] = -_LARGEST_BOUND


def _rewrite_union(node: dict[str, Any]) -> None:
    # Where a discriminator has a default, the branches overlap unless it is written.
    tag, required = node.get("discriminator"), node.get("required", [])
    is_tagged = isinstance(tag, Mapping) and "propertyName" in tag and isinstance(required, list)
    if is_tagged and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
        node["required"] = [*required, node["discriminator"]["propertyName"]]
    # A branch that cannot be enforced is never chosen, such as a decimal written as a string.
    if isinstance(branches := node.get("anyOf"), list):
        others = [each for each in branches if not _has_bad_pattern(each)]
        if any(each not in ({"type": "null"}, False) for each in others):
            node["anyOf"] = [each if each in others else False for each in branches]


def _rewrite_pattern(node: dict[str, Any]) -> None:
    """Converts JavaScript's syntax to Rust's. Leading look-aheads become patterns of their own."""
    if not isinstance(pattern := node.get("pattern"), str):
        return
    if node.get("format") == "duration" and pattern.startswith(_ZOD_DURATION):
        del node["pattern"]  # the format is enforced, and is narrower
        return
    pattern, more = _PATTERN_PART.sub(_rust_class, pattern), []
    if pattern.startswith(_NO_STRAY_DOTS) and "|" not in pattern:
        pattern, more = "^" + pattern.removeprefix(_NO_STRAY_DOTS), [r"^([^.]+\.?)*$"]
    while "|" not in pattern and (ahead := _LEADING_LOOK_AHEAD.match(pattern)):
        pattern, more = "^" + pattern[ahead.end() :], [*more, "^" + ahead[1]]
    if pattern == node["pattern"] or not _has_bad_pattern(node):
        return  # one that compiles keeps its meaning, as `[^]]` has it in Python and Rust
    parts = [{"pattern": each} for each in more]
    if isinstance(others := node.get("allOf", []), list) and not any(map(_has_bad_pattern, parts)):
        node |= {"pattern": pattern} | ({"allOf": others + parts} if parts else {})


def _rust_class(part: re.Match[str]) -> str:
    def escape(item: re.Match[str]) -> str:
        text = item[0]
        if len(text) == 3:  # a hyphen next to `\w` is no range
            return text.replace("-", r"\-")
        return "\\" + text if len(text) == 1 else text

    text = part[0]
    if text == "[^]":
        return r"[\s\S]"
    if text.startswith("\\") or "[:" in text[1:]:
        return text
    return "[" + _CLASS_PART.sub(escape, text[1:])


def _has_bad_pattern(node: object) -> bool:
    if not isinstance(node, Mapping) or "pattern" not in node:
        return False
    schema = json.dumps({"type": "string", "pattern": node["pattern"]})
    return bool(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {schema}")))


def _rewrite_property_names(node: dict[str, Any], root: JsonSchema) -> None:
    """Rewrites the keys of a typed dictionary or record as properties."""
    if not isinstance(names := node.get("propertyNames"), Mapping):
        return
    limits = {key: value for key, value in resolved(names, root).items() if key not in ANNOTATIONS}
    if limits.get("type") == "string":
        del limits["type"]
    if limits == {"format": "uuid"}:
        limits = {"pattern": _UUID}
    elif limits and limits.keys() <= {"minLength", "maxLength"}:
        lengths = f"{limits.get('minLength', 0)},{limits.get('maxLength', '')}"
        limits = {"pattern": rf"^[\s\S]{{{lengths}}}$"}
    values = node.get("additionalProperties", True)
    keys = [limits["const"]] if "const" in limits else limits.get("enum")
    if limits:
        if len(limits) > 1 or "properties" in node or "patternProperties" in node:
            return
        if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            node["properties"] = dict.fromkeys(keys, values)
        elif isinstance(pattern := limits.get("pattern"), str) and not _has_bad_pattern(limits):
            node["patternProperties"] = {pattern: values}
        else:
            return
        node["additionalProperties"] = False
    del node["propertyNames"]
