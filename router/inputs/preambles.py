"""Shows the text beside a past call before that call, where the model wrote it.

Gemma 4's template would put it after the results, and end the turn there. gpt-oss's would show it
as reasoning, and refuses it if there is reasoning too.
"""

import re
import secrets
from collections.abc import Callable

from router.inputs.chat_rewrites import TemplateInput, texts_of
from router.outputs.parsers.answer_formats import PreambleForm


def render_with_preambles(
    chat: TemplateInput, run_template: Callable[[TemplateInput], str], form: PreambleForm
) -> str:
    """The template gets the call alone, with a marker in its name for where the text belongs."""
    marker = f"baton{secrets.token_hex(8)}n"
    messages, preambles = list(chat.messages), dict[str, str]()
    for index, message in enumerate(messages):
        if "tool_calls" in message and (texts := texts_of(message)):
            preambles[str(index)] = "\n".join(texts).join(form.around)
            call, *others = message["tool_calls"]
            function = call["function"] | {"name": f"{marker}{index}x{call['function']['name']}"}
            calls = [call | {"function": function}, *others]
            messages[index] = message | {"content": message["content"][:0], "tool_calls": calls}
    prompt = run_template(chat._replace(messages=messages))
    if not preambles:
        return prompt
    pieces = re.split(rf"{marker}(\d+)x", prompt)
    for at in range(1, len(pieces), 2):  # a call's result has the name, and so the marker, again
        before, start, head = pieces[at - 1].rpartition(form.call_start)
        preamble = preambles.pop(pieces[at], "") if start else ""
        pieces[at - 1 : at + 1] = before + preamble, start + head
    return "".join(pieces)
