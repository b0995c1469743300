"""The limits on a body's size that every protocol has."""

MAX_BODY_BYTES = 16 << 20
MAX_MESSAGES = 10_000
MAX_PARTS = 1000  # in one message; also the limit on its tool calls
MAX_TOOLS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024  # in each stop string, and in each bad word
MAX_ID_CHARACTERS = 1024
