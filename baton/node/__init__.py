"""The process shell that the roles plug into.

A node's front process runs `server.py`. Rank 0 runs `engine_loop.py`, which drives the state
machine in `node_core.py`.
"""
