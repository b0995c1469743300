"""Renders a client's chat template in a process of its own.

Jinja's sandbox keeps a template from reaching anything, but not from looping or allocating for
ever. Only a process can be given limits on both.
"""

import json
import resource
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from baton.checkpoint.template import compile_template
from baton.core.errors import RequestError

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 512 << 20
MAX_TEXT_BYTES = 16 << 20
_DEADLINE_S = 20  # for a host too busy to give it that much processor time


def render(source: str, variables: Mapping[str, object], field: str) -> str:
    """Blocks, so call it off the event loop."""
    command = [sys.executable, "-P", "-m", __name__]
    work = json.dumps([source, variables]).encode()
    reason = f"it ran past the limit of {MAX_CPU_S} s"
    with suppress(subprocess.TimeoutExpired):
        child = subprocess.run(command, input=work, capture_output=True, timeout=_DEADLINE_S)
        if child.returncode == 0:
            return child.stdout.decode()
        reason = child.stderr.decode(errors="replace").strip() or reason
    raise RequestError(f"{field} failed: {reason}", param=field)


def _main() -> None:
    source, variables = json.load(sys.stdin.buffer)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        text = compile_template(source).render(variables).encode()
    except MemoryError:
        sys.exit(f"it ran past the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory")
    except Exception as error:  # a template is a program, and may raise anything
        sys.exit(str(error)[:400] or type(error).__name__)
    if len(text) > MAX_TEXT_BYTES:
        sys.exit(f"its text is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    sys.stdout.buffer.write(text)


if __name__ == "__main__":
    _main()
