"""An approximate simulator that is fast enough for searches. `cluster.py` says why it exists."""
