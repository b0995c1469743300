"""The `signature` of a thinking block. It proves nothing: it carries thinking that is not shown."""

import base64

_PREFIX = "baton:"


def to_signature(omitted_thinking: str) -> str:
    """The result is never empty, because some clients drop a block that has no signature."""
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def from_signature(signature: str) -> str:
    """Returns the omitted thinking, or "" if another server made the signature."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("its signature has been changed; send it back as it came") from None
