"""Checks output paths before a run starts, so that a mistyped one does not waste the run."""

import os
from importlib.util import find_spec
from pathlib import Path

from baton.core.errors import BatonError

_PLOT_TYPES = (".png", ".svg", ".pdf")


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in _PLOT_TYPES:
        raise BatonError(f"--plot is {path}; it must end in {', '.join(_PLOT_TYPES)}")
    if path and not find_spec("matplotlib"):
        raise BatonError(
            "--plot needs matplotlib; install the plot extra: pip install 'baton-serve[plot]'"
        )
    check_writable(path)


def check_writable(path: Path | None) -> None:
    try:
        if path:
            is_new = not os.path.lexists(path)
            path.open("a").close()
            if is_new:  # a run that fails leaves no empty file
                path.unlink()
    except OSError as error:
        raise BatonError(f"cannot write {path}: {error.strerror}") from error
