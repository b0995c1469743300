"""Reads the arguments of a call, which may have been cut off."""

from pydantic_core import from_json


def parse_partial(text: str, *, keeps_open_string: bool = False) -> object:
    """Returns the value of JSON that may end early. Raises `ValueError` for any other fault.

    pydantic's partial mode alone also stops at a missing comma, and so it would read the unescaped
    quotes of `{"command": "echo "hi""}` as the command `echo `.
    """
    try:
        return from_json(text)
    except ValueError as error:
        if not str(error).startswith("EOF"):
            raise
    return from_json(text, allow_partial="trailing-strings" if keeps_open_string else True)
