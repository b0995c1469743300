"""Measures work in a way that no other load on the machine can change."""

import sys


def lines_run(function):
    """How many lines of Python the call executes."""
    lines = 0

    def trace(_frame, event, _argument):
        nonlocal lines
        lines += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines
