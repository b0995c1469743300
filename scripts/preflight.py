"""Says what this machine lacks for building Baton. It runs before anything is installed."""

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig


def find_missing() -> "str | None":
    """Returns the first requirement that is missing, and how to get it."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the check)
        found = sys.version.split()[0]
        return f"Python 3.11 or later, and {sys.executable} is {found}; try PYTHON=python3.12"
    if not importlib.util.find_spec("ensurepip"):
        return "Python's venv module (Debian and Ubuntu: apt install python3-venv)"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's headers (Debian and Ubuntu: apt install python3-dev)"
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
    if not shutil.which(compiler):
        return (
            f"a C++ compiler, and there is no {compiler} "
            "(Debian and Ubuntu: apt install g++; macOS: xcode-select --install)"
        )
    return None


if __name__ == "__main__":
    missing = find_missing()
    sys.exit(missing and f"Baton needs {missing}")
