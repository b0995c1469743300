"""The `baton bench` subcommands: one module each, on the harness in `harness.py`."""
