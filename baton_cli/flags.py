"""Turns the settings' fields into flags. A flag overrides its variable, and that `--config`."""

import json
import math
from collections.abc import Callable
from dataclasses import Field, dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from baton.core.settings import flag
from baton_cli.config_file import read_config

CONTEXT = {
    "token_normalize_func": lambda token: token.replace("_", "-"),
    "help_option_names": ["-h", "--help"],
}
Model = Annotated[
    str, typer.Argument(help="A Hugging Face name, or a folder. Or --model.", envvar="BATON_MODEL")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


@dataclass(frozen=True)
class ServerSettings:
    """The flags of a command that calls a running server."""

    url: str = flag("http://127.0.0.1:8000", "Any OpenAI-compatible server.")
    served_model_name: str | None = flag(None, "The model to ask for. Default: the first listed.")
    api_key: str | None = flag(None, "The server's bearer token.")


class ModelCommand(TyperCommand):
    """A command that also accepts MODEL as `--model NAME`, and vLLM's lists of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word.removeprefix("--model=") for word in args]
        if "--model" in words[:-1]:
            at = words.index("--model")
            words = [words[at + 1], *words[:at], *words[at + 2 :]]
        return super().parse_args(ctx, _join_lora_modules(_join_target_modules(words)))


def _join_target_modules(words: list[str]) -> list[str]:
    """Makes one word of the values of `--lora-target-modules`, which run up to the next flag."""
    for start, word in enumerate(words, 1):
        if word.replace("_", "-") == "--lora-target-modules":
            names = [*takewhile(lambda each: not each.startswith("-"), words[start:])]
            if names:
                return [*words[:start], ",".join(names), *words[start + len(names) :]]
    return words


def _join_lora_modules(words: list[str]) -> list[str]:
    """Makes one JSON list of the values of `--lora-modules`, since an option takes one word."""
    others, modules = list[str](), list[str]()
    is_in_list = needs_value = False
    for index, word in enumerate(words):
        name, has_value, value = word.partition("=")
        if name.replace("_", "-") == "--lora-modules" and (has_value or words[index + 1 :]):
            modules += [value] if has_value else []
            is_in_list, needs_value = True, not has_value
        elif is_in_list and (needs_value or (word[:1] != "-" and (has_value or word[:1] == "{"))):
            modules.append(word)
            needs_value = False
        else:
            others.append(word)
            is_in_list = False
    return [f"--lora-modules={json.dumps(modules)}", *others] if modules else others


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each of a command's dataclass parameters with one option for each of its fields.

    Fields of the same name share an option, whose help and default are those of the first.
    """
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    flags: dict[str, Parameter] = {}
    for group in groups.values():
        for field in fields(group):
            flags.setdefault(field.name, _option(group, field))

    @wraps(command)
    def run(config: Path | None, **values: Any) -> None:
        given = {name: values.pop(name) for name in flags}
        for name, group in groups.items():
            values[name] = group(**{f.name: _parsed(f, given[f.name]) for f in fields(group)})
        command(**values)

    options = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters if p.name not in groups]
    options += flags.values()
    options.append(Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=_Config))
    run.__signature__ = Signature(options)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in options}
    return run


def _option(group: type, field: Field[Any]) -> Parameter:
    short = field.metadata["short"]
    option = typer.Option(
        *((f"--{field.name.replace('_', '-')}", short) if short else ()),
        case_sensitive=False,
        help=field.metadata["help"],
        min=field.metadata["min"],
        max=field.metadata["max"],
        callback=_refuse_nan if field.type in (float, float | None) else None,
        envvar=f"BATON_{field.name.upper()}",
        show_envvar=False,
        rich_help_panel=group.__name__.removesuffix("Settings"),
    )
    kind, default = field.type, field.default
    if field.metadata["parse"]:  # Typer takes the text, and `_parsed` converts it
        kind, default = str | None, default and str(default)
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parsed(field: Field[Any], value: object) -> object:
    parse = field.metadata["parse"]
    return parse(value) if parse and value is not None else value


def _refuse_nan(value: float | None) -> float | None:
    if value and math.isnan(value):  # NaN passes every range check
        raise typer.BadParameter("it must be a number")
    return value


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path:
        names = {parameter.name for parameter in context.command.params if parameter.name}
        context.default_map = read_config(path, names - {"config"})


_Config = Annotated[
    Path | None,
    typer.Option(
        help="YAML file with any of these flags. Flags and BATON_* variables override it.",
        envvar="BATON_CONFIG",
        show_envvar=False,
        callback=_load_config,
        is_eager=True,
    ),
]
