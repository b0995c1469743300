"""Reads a `--config` file into the text that each flag would have been given."""

import difflib
import json
from collections.abc import Collection
from pathlib import Path

import yaml

from baton.core.errors import BatonError


def read_config(path: Path, names: Collection[str]) -> dict[str, str]:
    """Returns the file's settings, whose keys must be among `names`."""
    try:
        loader = yaml.SafeLoader(path.read_bytes())  # as bytes, so that it sees a BOM
        return _read_settings(loader, path, names)
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BatonError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise BatonError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error


def _read_settings(loader: yaml.SafeLoader, path: Path, names: Collection[str]) -> dict[str, str]:
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise BatonError(f"{path} must hold lines such as `port: 8000`")

    settings: dict[str, str] = {}
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).lstrip("-").replace("-", "_").lower()
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"; did you mean {close[0].replace('_', '-')}?" if close else ""
            raise BatonError(f"{where}: there is no setting {key.value}{hint}")
        if name in settings:
            raise BatonError(f"{where}: {key.value} is set twice")
        if isinstance(value, yaml.SequenceNode):
            if name not in ("lora_modules", "lora_target_modules"):
                raise BatonError(f"{where}: {key.value} takes one value, not a list")
            settings[name] = json.dumps(loader.construct_sequence(value, deep=True), default=str)
        elif isinstance(value, yaml.MappingNode):
            settings[name] = json.dumps(loader.construct_mapping(value, deep=True), default=str)
        elif not value.tag.endswith(":null"):
            settings[name] = value.value  # as typed: YAML would read a key of 0123 as 83
    return settings
