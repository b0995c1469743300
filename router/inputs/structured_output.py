"""Reads from a body what shape the answer must have: a grammar, and how calls are written."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from baton.core.errors import RequestError
from baton.sandbox.fork_server import set_current_field
from router.api.openai.schemas.conversation import NamedTool
from router.api.openai.schemas.generation import ChatBody, GenerationBody
from router.inputs.grammars import GrammarBuilder, Tool
from router.outputs.parsers.formats import DEFAULT_TOOL_FORMAT
from router.outputs.parsers.tool_calls import ToolFormat


class Structure(NamedTuple):
    grammar: str | None = None
    field: str | None = None  # that asked for the grammar
    calls: ToolFormat | None = None  # to read from the answer


def of_text(body: GenerationBody, grammars: GrammarBuilder) -> Structure:
    asked = [way for way in _ways(body, grammars) if way[1] is not None] if body.is_slow else []
    if not asked:
        return Structure()
    field, value, build = asked[-1]
    if len(asked) > 1:
        raise RequestError(f"give only one of {asked[0][0]} and {field}", param=field)
    set_current_field(field)
    return Structure(build(value, field), field)


def of_chat(body: ChatBody, grammars: GrammarBuilder, form: ToolFormat | None) -> Structure:
    """A call that is required leaves no text for another grammar to shape."""
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return of_text(body, grammars)
    if choice == "auto":
        if form is None:
            raise RequestError(
                "tool_choice 'auto', the default with tools, needs --tool-call-parser",
                param="tool_choice",
            )
        return of_text(body, grammars)._replace(calls=form)

    functions = [tool.function for tool in body.tools]
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each.name == choice.function.name][:1]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    tools = [Tool(each.name, each.parameters, bool(each.strict)) for each in functions]
    form = form or DEFAULT_TOOL_FORMAT
    parallel = body.parallel_tool_calls and choice == "required"
    set_current_field("tools")
    return Structure(grammars.tool_calls(tools, form, parallel=parallel), "tools", form)


def _ways(
    body: GenerationBody, grammars: GrammarBuilder
) -> Iterator[tuple[str, object, Callable[[Any, str], str]]]:
    """Each field that can ask for a grammar, its value or None, and what builds the grammar."""

    def any_object(_: object, field: str) -> str:
        return grammars.json_object(field)

    if (form := body.response_format) and form.type == "json_object":
        yield "response_format", True, any_object
    elif form and form.type == "json_schema":
        if form.json_schema is None:
            field = "response_format.json_schema"
            raise RequestError(f"{field} is required with that type", param=field)
        yield "response_format", form.json_schema.definition, grammars.json_schema
    if outputs := body.structured_outputs:
        yield "structured_outputs.json", outputs.json_schema, grammars.json_schema
        yield "structured_outputs.json_object", outputs.json_object or None, any_object
        yield "structured_outputs.regex", outputs.regex, grammars.regex
        yield "structured_outputs.choice", outputs.choice, grammars.choice
        yield "structured_outputs.grammar", outputs.grammar, grammars.grammar
    yield "guided_json", body.guided_json, grammars.json_schema
    yield "guided_regex", body.guided_regex, grammars.regex
    yield "guided_choice", body.guided_choice, grammars.choice
    yield "guided_grammar", body.guided_grammar, grammars.grammar
