"""Starts, connects and supervises the processes of `baton serve`, `router` and `node`."""
