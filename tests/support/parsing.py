"""Runs an `OutputParser` over pieces of text, and joins its events as a client would."""

from router.outputs.events import Content, Reasoning, ToolCallArguments, ToolCallStart

SAMPLE_CALLS = [("go", {"to": "Oslo", "by": [1]}), ("now", {})]
_ARGUMENTS = '{"to": "Oslo", "by": [1]}'
_GO, _NOW = f'{{"name": "go", "arguments": {_ARGUMENTS}}}', '{"name": "now", "arguments": {}}'


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# `SAMPLE_CALLS` as each family writes them, by the name in `formats.py`.
SAMPLES = {
    "HERMES": f"<tool_call>\n{_GO}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>",
    "LLAMA3_JSON": f"{_GO}; {_NOW}".replace("arguments", "parameters"),
    "PYTHONIC": '[go(to="Oslo", by=[1]), now()]',
    "LLAMA4_PYTHONIC": '[go(to="Oslo", by=[1]), now()]',
    "QWEN3_CODER": (
        "<tool_call>\n<function=go>\n<parameter=to>\nOslo\n</parameter>\n<parameter=by>\n[1]\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n"
        "</tool_call>"
    ),
    "MISTRAL_LIST": f"[TOOL_CALLS][{_GO}, {_NOW}]",
    "MISTRAL_ARGS": f"[TOOL_CALLS]go[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
    "DEEPSEEK_V3": _deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>go\n```json\n{_ARGUMENTS}\n```"
        "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    ),
    "DEEPSEEK_V31": _deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>go<|tool_sep|>{_ARGUMENTS}<|tool_call_end|>"
        "<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    ),
    "DEEPSEEK_V32": (
        '<@function_calls>\n<@invoke name="go">\n<@parameter name="to" string="true">Oslo'
        '</@parameter>\n<@parameter name="by" string="false">[1]</@parameter>\n</@invoke>\n'
        '<@invoke name="now">\n</@invoke>\n</@function_calls>'
    ).replace("@", "\uff5cDSML\uff5c"),
    "KIMI_K2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.go:0<|tool_call_argument_begin|>"
        f"{_ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "GLM45": (
        "<tool_call>go\n<arg_key>to</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>by</arg_key>\n"
        "<arg_value>[1]</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>"
    ),
    "GLM47": (
        "<tool_call>go<arg_key>to</arg_key><arg_value>Oslo</arg_value><arg_key>by</arg_key>"
        "<arg_value>[1]</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "NEMOTRON_JSON": f"<TOOLCALL>[{_GO}, {_NOW}]</TOOLCALL>",
    "MINIMAX": f"<tool_calls>\n{_GO}\n{_NOW}\n</tool_calls>",
    "MINIMAX_M2": (
        '<minimax:tool_call>\n<invoke name="go">\n<parameter name="to">Oslo</parameter>\n'
        '<parameter name="by">[1]</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
        "</minimax:tool_call>"
    ),
    "GRANITE": f"<|tool_call|>[{_GO}, {_NOW}]",
    "GEMMA4": (
        '<|tool_call>call:go{by:[1],to:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:now{}<tool_call|>'
    ),
    "DEFAULT_TOOL_FORMAT": f"{_GO}\n{_NOW}",
}


def parse(parser, pieces, is_cut_off=False):
    """Returns the reasoning, the content, and each call's name and arguments."""
    reasoning, content, calls = [], [], []
    deltas = [delta for piece in pieces for delta in parser.push(piece)]
    for delta in deltas + parser.flush(is_cut_off=is_cut_off):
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
