"""Rank 0's half of the KV store: it decides what to load and to write. It does no I/O."""
