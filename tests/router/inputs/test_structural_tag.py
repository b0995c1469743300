"""A structural tag allows any text, but only the listed structures after a trigger."""

import json

import pytest

from baton.core.errors import RequestError
from tests.support.grammars import Model

NUMBERED = {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"]}
TAG = {
    "structures": [
        {"begin": "<f=a>", "schema": NUMBERED | {"$defs": {"n": {"const": 1}}}, "end": "</f>"},
        {"begin": "<f=ab>", "schema": {"type": "boolean"}, "end": "</f>"},
        {"begin": "<call>\n", "schema": {"type": "integer"}, "end": "\n</call>"},
        {"begin": "é<note>", "schema": {"type": "null"}, "end": ""},
    ],
    "triggers": ["<f=", "<call>", "é<note>"],
}
ALLOWED = [
    "",
    "Only text, with <f and\né.",
    'So <f=a>{"n": 1}</f>',
    "<f=ab>true</f><f=ab>false</f> and <call>\n12\n</call> more",
    "<call>\n1\n</call>",
    "Café<note>null.",
]
FORBIDDEN = [
    "<f=c>true</f>",
    'So <f=a>{"n": 2}</f>',
    "<f=ab>true",
    "<f=ab>true</f> <f=",
    "Text <call>\nno\n</call>",
    "Café<note>1",
]


@pytest.mark.parametrize("add_tags", [None, "add_tokens", "add_special_tokens"])
def test_a_trigger_must_lead_to_one_of_its_structures(tmp_path, add_tags):
    model = Model(tmp_path, add_tags, ["<call>", "</call>", "<note>"])
    grammar = model.grammars.structural_tag(json.dumps(TAG), "structural_tag")
    assert [text for text in ALLOWED + FORBIDDEN if model.accepts(grammar, text)] == ALLOWED


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (TAG | {"triggers": ["<f="]}, "starts with no trigger"),
        (TAG | {"triggers": ["<", "é", "x"]}, "'x' starts no structure"),
        (TAG | {"triggers": [""]}, "'' starts no structure"),
        ({"format": {"type": "any_text"}}, "tag.structures: Field required"),
        ("{", "Invalid JSON"),
    ],
)
def test_a_malformed_tag_is_refused(tmp_path, value, words):
    with pytest.raises(RequestError, match=words):
        Model(tmp_path).grammars.structural_tag(value, "tag")
