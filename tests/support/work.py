"""Measures work in a way that no other load on the machine can change."""

import gc
import sys


def lines_run(function):
    """Returns how many lines of Python the call executes."""
    lines = 0

    def trace(_frame, event, _argument):
        nonlocal lines
        lines += event == "line"
        return trace

    before = sys.gettrace()
    gc.disable()  # a collection would run callbacks, which would be counted
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return lines
