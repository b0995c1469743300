"""Runs an `OutputParser` over pieces of text, and joins its events as a client would."""

from router.outputs.events import Content, Reasoning, ToolCallArguments, ToolCallStart


def parse(parser, pieces):
    """Returns the reasoning, the content, and each call's name and arguments."""
    reasoning, content, calls = [], [], []
    for delta in [delta for piece in pieces for delta in parser.push(piece)] + parser.flush():
        match delta:
            case Reasoning(text) if text:
                reasoning.append(text)
            case Content(text) if text:
                content.append(text)
            case ToolCallStart(index, name) if index == len(calls):
                calls.append((name, []))
            case ToolCallArguments(index, text) if text and index == len(calls) - 1:
                calls[index][1].append(text)
            case _:
                raise AssertionError(f"{delta} is empty or out of order")
    return "".join(reasoning), "".join(content), [(name, "".join(texts)) for name, texts in calls]
