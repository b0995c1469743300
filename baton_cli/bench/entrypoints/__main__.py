"""Calls an entry point's `main`, with the parent's arguments converted to the annotated types."""

from importlib import import_module
from inspect import iscoroutine

import uvloop
from pydantic import ConfigDict, validate_call

from baton_cli.launch.child_process import ParentPipe, run_child


def call_main(parent: ParentPipe) -> None:
    name, arguments = parent.receive(tuple[str, list[object]])
    with_conversion = validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    main = with_conversion(import_module(f"{__package__}.{name}").main)
    if iscoroutine(result := main(parent, *arguments)):
        uvloop.run(result)


if __name__ == "__main__":
    run_child(call_main)
