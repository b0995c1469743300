"""Rewrites a Lark grammar that has no recursion as one regular expression.

A custom tool's input is a string argument of a call, so the model writes it with JSON's escapes. A
schema's `pattern` applies through those escapes, and a nested grammar would not.
"""

import json
import re
from collections import deque
from collections.abc import Iterable

MAX_PATTERN_CHARACTERS = 1 << 16

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|//.*|\#.*|->[ \t]*\w+|\n\s*(?=\|))
    |"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\\n]|\\.)+/[is]*
    |~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{\d*,?\d*\}|\.\.|%?\w[\w-]*(?:\.\w+)?|.|\n""",
    re.VERBOSE,
)
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]|[\x00-\x1f]")
_INT = "[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}[eE][+-]?{_INT}|{_DECIMAL}(?:[eE][+-]?{_INT})?)"
_COMMON = {  # what `%import common.NAME` offers
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def lark_to_regex(grammar: str) -> str:
    """Returns a pattern for the rule `start`. Raises `ValueError` with the reason if it cannot."""
    try:
        return _Rules(grammar).pattern_of("start")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class _Rules:
    """A grammar's rules and terminals. Each is expanded when it is first used."""

    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str | None] = {}  # None while a rule is being expanded
        line: list[str] = []
        for token in _TOKEN.finditer(grammar + "\n"):
            if token[0] == "\n" and not token["skipped"]:
                self._define(line)
                line = []
            elif not token["skipped"]:
                line.append(token[0])

    def pattern_of(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise ValueError(f"{name!r} is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._alternatives(deque([*self._bodies[name], "\n"]), "\n")
        if (pattern := self._patterns[name]) is None:
            raise ValueError(f"the rule {name!r} is recursive; write it with * or + instead")
        return pattern

    def _define(self, line: list[str]) -> None:
        match line:
            case []:
                pass
            case ["%import", path] if path.removeprefix("common.") in _COMMON:
                self._import([path.removeprefix("common.")])
            case ["%import", "common", "(", *names, ")"] if {*names} <= {*_COMMON, ","}:
                self._import(name for name in names if name != ",")
            case ["?" | "!", name, ":", *body] | [name, ":", *body]:
                self._bodies[name.partition(".")[0]] = body  # a priority may follow the dot
            case _:
                raise ValueError(f"the line {' '.join(line)[:100]!r} is not supported")

    def _import(self, names: Iterable[str]) -> None:
        self._patterns |= {name: f"(?:{_COMMON[name]})" for name in names}

    def _alternatives(self, tokens: deque[str], end: str) -> str:
        pattern = ""
        while (token := tokens.popleft()) != end:
            pattern += token if token == "|" else _repeated(self._atom(token, tokens), tokens)
            if len(pattern) > MAX_PATTERN_CHARACTERS:
                raise ValueError(f"it expands to over {MAX_PATTERN_CHARACTERS:,} characters")
        return f"(?:{pattern})"

    def _atom(self, token: str, tokens: deque[str]) -> str:
        if token == "(":
            return self._alternatives(tokens, ")")
        if token == "[":
            return f"(?:{self._alternatives(tokens, ']')}?)"
        if token[0] == '"' and tokens[0] == "..":
            tokens.popleft()
            return f"[{_literal(token)}-{_literal(tokens.popleft())}]"
        if token[0] == '"':
            return f"(?{'i' * token.endswith('i')}:{_literal(token.removesuffix('i'))})"
        if token[0] == "/" and len(token) > 1:
            pattern, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{pattern})"
        if token[0].isalpha() or token[0] == "_":
            return self.pattern_of(token)
        raise ValueError(f"{token!r} is not expected there")


def _repeated(atom: str, tokens: deque[str]) -> str:
    """Applies the operator that follows an atom, if there is one."""
    if tokens[0] in ("?", "*", "+"):
        return atom + tokens.popleft()
    if len(tokens[0]) > 1 and tokens[0][0] in "~{":
        counts = re.sub(r"[~{} \t]", "", tokens.popleft()).replace("..", ",")
        return f"{atom}{{{'0' * counts.startswith(',')}{counts}}}"
    return atom


def _literal(token: str) -> str:
    try:
        text = str(json.loads(re.sub(r"\\x(..)|(\\.)", lambda m: m[2] or rf"\u00{m[1]}", token)))
    except ValueError:
        raise ValueError(f"{token[:100]!r} is not a valid string") from None
    return _SPECIAL.sub(lambda m: rf"\x{ord(m[0]):02x}" if m[0] < " " else rf"\{m[0]}", text)
