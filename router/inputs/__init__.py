"""Turns a protocol-neutral request into token ids, sampling parameters and constraints.

`request.py` and `conversation.py` define the input, `prepared.py` the result, and `processor.py`
has the steps between them. Nothing here knows any protocol's bodies.
"""
