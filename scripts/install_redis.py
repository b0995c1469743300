"""Puts `redis-server` into this virtual environment for the tests, unless the machine has one.

It needs no root. Debian's packages are unpacked, not installed; conda-forge is the second choice.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = Path(sys.prefix, "redis")
WRAPPER = Path(sys.prefix, "bin", "redis-server")


class UnavailableError(Exception):
    """One source could not supply a working server."""


def run(*command: str | Path, check: bool = True) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise UnavailableError(f"cannot run {command[0]}: {error.strerror}") from error
    if check and done.returncode:
        raise UnavailableError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")


def from_debian() -> tuple[Path, list[Path]]:
    """Returns the program, and the folders of the libraries that this machine lacked."""
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", "-o", "Debug::NoLocking=true"]
        apt += ["-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
        run(*apt, "update", check=False)  # the source that fails may be one that we do not need
        download = "install", "--download-only", "--reinstall", "--no-install-recommends"
        run(*apt, *download, "redis-server", "redis-tools")
        for package in Path(scratch, "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", package, PREFIX)
    return PREFIX / "usr/bin/redis-server", sorted({lib.parent for lib in PREFIX.rglob("*.so.*")})


def from_conda_forge() -> tuple[Path, list[Path]]:
    client = next(filter(shutil.which, ("micromamba", "mamba", "conda")), "micromamba")
    channel = "--override-channels", "-c", "conda-forge"
    run(client, "create", "-qy", "-p", PREFIX, *channel, "redis-server")
    return PREFIX / "bin/redis-server", []


def write_wrapper(program: Path, libraries: list[Path]) -> None:
    lines = ["#!/bin/sh"]
    if libraries:
        lines.append(f"export LD_LIBRARY_PATH={shlex.quote(':'.join(map(str, libraries)))}")
    lines.append(f'exec {shlex.quote(str(program))} "$@"\n')
    WRAPPER.write_text("\n".join(lines))
    WRAPPER.chmod(0o755)


def main() -> None:
    if shutil.which("redis-server") or WRAPPER.exists():
        return
    failures = []
    for name, fetch in (("Debian", from_debian), ("conda-forge", from_conda_forge)):
        print(f"Fetching redis-server from {name} into {PREFIX}", flush=True)
        shutil.rmtree(PREFIX, ignore_errors=True)
        try:
            write_wrapper(*fetch())
            run(WRAPPER, "--version")
            return
        except UnavailableError as error:
            WRAPPER.unlink(missing_ok=True)
            failures.append(f"{name}: {error}")
    advice = "Some tests need redis-server. Install it (macOS: brew install redis), or micromamba."
    sys.exit("\n".join([*failures, advice]))


if __name__ == "__main__":
    main()
